"""A constrained reply always fits its schema, and the loss is taken from the odds that it was drawn with."""

import json
import random
from collections import Counter
from typing import Literal

import pytest
import torch
from grpo_course import (
    Action,
    CourseError,
    Episode,
    Run,
    Step,
    collect,
    get_profile,
    load_agent,
    load_log,
    make_env,
    narrow,
    train,
)
from grpo_course.core.grpo import GRPO
from grpo_course.core.schemas import reply_schema
from grpo_course.engine.bridge import BatchTrainer
from grpo_course.engine.choices import read
from grpo_course.engine.engines import StockEngine
from grpo_course.engine.weights import trainable
from pydantic import Field
from toy import Lamp

PROFILE = get_profile("dry")


class Line(Action):
    shelf: Literal["north", "northeast", "south"]
    units: int = Field(ge=-3, le=12)


class Delivery(Action):
    note: str = Field("", exclude=True)
    lines: list[Line] = Field(max_length=2)
    share: float = Field(gt=0, le=1)
    urgent: bool | None = None


class Small(Action):
    shelf: Literal["north", "northeast", "south"]
    units: int = Field(ge=-1, le=1)


class Label(Action):
    word: str = Field(max_length=3)


def lamp_with(schema):
    def step(self, reply):
        self.won = sum(map(ord, reply)) % 5 / 4
        return Step.of(self.parse(reply), "", self.won, True)

    return type("Other", (Lamp,), {"action_schema": schema, "step": step})()


@pytest.fixture(scope="module")
def agent():
    return load_agent(PROFILE)


def every_reply(constraint, said=()):
    if said and said[-1] == constraint.vocabulary.end:
        return [list(said)]
    return [
        reply for token in constraint.next_tokens(said) for reply in every_reply(constraint, (*said, token))
    ]


@pytest.mark.parametrize("schema", [Delivery, Label])
def test_an_untrained_models_replies_are_all_clean(agent, schema):
    torch.manual_seed(0)
    episode = Episode.start(lamp_with(schema), 0)
    replies = agent([episode] * 40, temperature=3.0)
    assert len(set(replies)) > 10
    assert {episode.fork().step(reply).problems for reply in replies} == {()}


@pytest.mark.parametrize("name", ["building", "incident", "supply", "origami"])
def test_the_built_in_schemas_can_be_enforced(agent, name):
    env, rng = make_env(name), random.Random(0)
    for _ in range(5):
        reply = agent.decode(agent.constraint(env).random_tokens(rng, 2000))
        assert not reply.truncated and env.action_schema.model_validate_json(reply.text, strict=True)


def test_every_action_can_be_written_and_in_only_one_way(agent):
    texts = [agent.decode(reply).text for reply in every_reply(agent.constraint(lamp_with(Small)))]
    wanted = [{"shelf": s, "units": u} for s in ("north", "northeast", "south") for u in (-1, 0, 1)]
    assert sorted(texts) == sorted(map(json.dumps, wanted))


def test_real_numbers_become_a_few_values_and_notes_are_left_out():
    fields = reply_schema(Delivery)["properties"]
    assert list(fields) == ["lines", "share", "urgent"]
    assert fields["share"] == {"enum": [n / 10 for n in range(1, 11)]}
    assert make_env("building").reply_schema()["properties"]["hvac_power_level"] == {
        "enum": [0, 0.3, 0.6, 0.9]
    }


def test_choices_can_depend_on_the_state(agent, tmp_path):
    class OneDoor(Lamp):
        def reply_schema(self):
            return narrow(super().reply_schema(), door=[int(self.lit)])

    assert {played.score for played in collect(OneDoor(), agent, range(8))} == {1}
    Run(OneDoor(), PROFILE.but(steps=1), tmp_path).evaluate()
    assert load_log(tmp_path)[0]["grad_norm"] == 0  # nothing was chosen
    with pytest.raises(CourseError, match="no field 'window'"):
        narrow(Lamp().reply_schema(), window=[1])
    with pytest.raises(CourseError, match="No value is left"):
        narrow(Lamp().reply_schema(), door=[])


def test_a_schema_that_nothing_fits_is_named(agent):
    with pytest.raises(CourseError, match="Can't constrain"):
        agent.vocabulary.constraint({"type": "integer", "minimum": 3, "maximum": 1})


def test_replies_are_drawn_with_the_odds_that_the_loss_reads(agent):
    torch.manual_seed(0)
    episode, draws, temperature = Episode.start(lamp_with(Small), 0), 2000, 2.0
    (prompt, *_), drawn = agent.sample([episode] * draws, temperature)
    constraint, counts = agent.constraint(episode.env), Counter(map(tuple, drawn))
    replies = every_reply(constraint)
    with torch.no_grad():
        odds = read(agent.engine, [prompt] * 9, replies, [constraint] * 9, temperature).logps.sum(1).exp()
    seen = torch.tensor([counts[tuple(reply)] for reply in replies]) / draws
    assert odds.sum() == pytest.approx(1, abs=1e-5) and odds.max() < 0.9
    assert ((seen - odds).abs() < 4 * (odds * (1 - odds) / draws).sqrt() + 1e-3).all()


def test_the_stock_engine_gives_the_same_greedy_replies(agent):
    episodes = [Episode.start(lamp_with(Delivery), seed) for seed in (0, 1)]
    prompts, replies = agent.sample(episodes, 0)
    constraints = [agent.constraint(episode.env) for episode in episodes]
    assert StockEngine(agent.model).generate(prompts, 44, 0, agent.stop, constraints=constraints) == replies


@pytest.mark.parametrize(
    "changes",
    [{}, {"shared_prefixes": False, "prompts_per_pass": 1}, {"lora_layers": 0.5, "temperature": 1.5}],
    ids=str,
)
@pytest.mark.parametrize("schema", [Small, Label])
def test_the_gradient_is_that_of_the_formula_written_out(schema, changes, monkeypatch):
    """loss = the mean over chosen tokens of -advantage * log p(token) - pull * mean log p(open tokens)"""
    agent = load_agent(PROFILE.but(steps=1, exploration=1.0, **changes))
    weights, caught, batches = trainable(agent.model), [], []
    torch.manual_seed(0)
    for weight in weights.values():
        weight.data += 0.05 * torch.randn_like(weight)
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    make, step = GRPO.sample_and_score, BatchTrainer.training_step
    monkeypatch.setattr(GRPO, "sample_and_score", lambda *args: batches.append(make(*args)) or batches[-1])

    def catch(*args, **options):
        loss = step(*args, **options)
        caught[:] = [weight.grad.clone() for weight in weights.values()]
        return loss

    monkeypatch.setattr(BatchTrainer, "training_step", catch)
    (row,) = train(agent, lamp_with(schema))

    for name, weight in weights.items():
        weight.data = before[name]
    samples = batches[0].samples
    rewards = torch.tensor([sample.reward for sample in samples]).view(-1, agent.profile.group_size)
    leads = (rewards - rewards.mean(1, keepdim=True)).flatten()
    terms = []
    for sample, advantage in zip(samples, leads / (leads.square().mean().sqrt() + 1e-6), strict=True):
        logits = agent.model(torch.tensor([sample.prompt + sample.reply])).logits[0, len(sample.prompt) - 1 :]
        for place, token in enumerate(sample.reply):
            if len(allowed := sample.constraint.next_tokens(sample.reply[:place])) > 1:
                logps = (logits[place, allowed] / agent.profile.temperature).log_softmax(0)
                still_open = logps if len(allowed) <= 256 else logps.topk(4).values
                terms.append(-advantage * logps[allowed.index(token)] - row["pull"] * still_open.mean())
    expected = torch.autograd.grad(torch.stack(terms).mean(), list(weights.values()))
    assert (
        leads.abs().max() > 0
        and row["pull"] > 0.01
        and max(gradient.abs().max() for gradient in expected) > 1e-2
    )
    torch.testing.assert_close(caught, list(expected), atol=2e-5, rtol=1e-4)
