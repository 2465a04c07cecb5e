"""The real trainer must learn something that no constant can, and only when its advantages are right."""

import pytest
import torch
from grpo_course import evaluate, get_profile, load_agent, make_env, train
from grpo_course.engine.bridge import PromptTrainer
from taught import teach_the_format
from toy import Lamp

ENV = Lamp()
PROFILE = get_profile("dry").but(
    max_reply_tokens=14, steps=40, warm_steps=60, warm_learning_rate=3e-3, learning_rate=3e-3
)


@pytest.fixture(scope="module")
def knows_the_format(tmp_path_factory):
    return teach_the_format(ENV, PROFILE, tmp_path_factory.mktemp("lamp") / "warm_start")


def score_after_training(adapter, seed=0):
    agent = load_agent(PROFILE, adapter)
    train(agent, ENV, seed=seed)
    return evaluate(ENV, {"model": agent}, 40)["policies"]["model"]["score"]


def test_a_tiny_model_learns_to_read_the_lamp(knows_the_format):
    assert score_after_training(knows_the_format) == 1


def test_with_the_advantages_flipped_it_does_not(knows_the_format, monkeypatch):
    honest = PromptTrainer._generate_and_score_completions

    def flipped(trainer, inputs):
        batch = honest(trainer, inputs)
        return batch | {"advantages": -batch["advantages"]}

    monkeypatch.setattr(PromptTrainer, "_generate_and_score_completions", flipped)
    _, median, best = sorted(score_after_training(knows_the_format, seed) for seed in range(3))
    assert median < 0.3 and best < 0.6  # a seed may end at a constant, which scores about 0.5


def test_the_warm_start_alone_learns_the_noisy_scripts_odds(knows_the_format):
    agent = load_agent(PROFILE, knows_the_format)
    prompts = [agent.encode([{"role": "user", "content": lamp}]) for lamp in ("on", "on", "off", "off")]
    replies = [agent.encode_reply(f'{{"door": {door}}}') for door in (0, 1, 0, 1)]
    with torch.no_grad():
        assert agent.engine.logprobs(prompts, replies)[0].sum(1).exp() == pytest.approx([0.5] * 4, abs=0.12)


def test_training_twice_with_one_seed_gives_one_result(knows_the_format):
    logs = [train(load_agent(PROFILE.but(steps=3), knows_the_format), ENV, seed=seed) for seed in (5, 5, 6)]
    first, again, other = ([row["grad_norm"] for row in log] for log in logs)
    assert first == again != other


def test_the_stock_path_trains_too(knows_the_format):
    agent = load_agent(PROFILE.but(steps=2, shared_prefixes=False), knows_the_format)
    assert [row["grad_norm"] > 0 for row in train(agent, ENV)] == [True, True]


def test_one_real_smollm2_step():
    """Downloads the model. Its untrained replies are all invalid, so the reward here is for their length."""
    profile = get_profile("cpu").but(steps=1, prompts_per_step=1, group_size=4, max_reply_tokens=8)
    agent, env = load_agent(profile), Lamp()
    assert agent.engine.description == "shared prefixes"

    class ByLength(type(profile.reward())):
        def judge(self, episode, reply):
            judged = super().judge(episode, reply)
            return type(judged)(judged.format, len(reply.text) / 100, judged.step)

    (row,) = train(agent, env, ByLength())
    moved = [weight.abs().max() > 0 for name, weight in agent.model.named_parameters() if "lora_B" in name]
    assert row["grad_norm"] > 0 and len(moved) == 12 * 7 and all(moved)

    prompt = agent.encode([{"role": "user", "content": make_env("building").reset(0)}])
    reply = agent.encode_reply('{"hvac_power_level": 0.3}')
    with torch.no_grad():
        logits = agent.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        ours = agent.engine.logprobs([prompt], [reply])[0][0]
    torch.testing.assert_close(ours, logits.log_softmax(-1)[range(len(reply)), reply], atol=2e-4, rtol=0)
