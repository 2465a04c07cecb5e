"""Whole-episode groups, the history's budget, and curricula, through the real trainer."""

import copy
import random
from collections import Counter

import pytest
import torch
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    Run,
    collect,
    evaluate,
    get_profile,
    grpo_config,
    load_agent,
    make_env,
    roll_out,
    scripted,
    show_mask,
    train,
)
from grpo_course.core.curriculum import Curriculum
from grpo_course.engine.bridge import PromptTrainer
from grpo_course.engine.weights import trainable
from grpo_course.training.pooled import PooledEpisodes
from taught import teach_the_format
from toy import Lamps, TwoLamps

ENV = TwoLamps()
PROFILE = get_profile("dry").but(
    max_reply_tokens=14, history_tokens=64, groups="episodes", prompts_per_pass=32
)
PROFILE = PROFILE.but(warm_steps=60, warm_learning_rate=3e-3, learning_rate=3e-3)


@pytest.fixture(scope="module")
def knows_the_format(tmp_path_factory):
    return teach_the_format(ENV, PROFILE, tmp_path_factory.mktemp("lamps") / "warm_start")


def test_a_tiny_model_learns_a_two_turn_task_that_pays_only_at_the_end(knows_the_format):
    """With fewer groups to a step, whether it gets there depends on the CPU's rounding."""
    profile = PROFILE.but(steps=60, prompts_per_step=16, group_size=6, prompts_per_pass=96)
    agent = load_agent(profile, knows_the_format)
    assert evaluate(ENV, {"model": agent}, 40)["policies"]["model"]["score"] < 0.6
    train(agent, ENV)
    assert evaluate(ENV, {"model": agent}, 40)["policies"]["model"]["score"] == 1


@pytest.mark.parametrize(("history", "shared"), [(0, True), (90, True), (90, False), (900, True)])
def test_the_loss_falls_on_exactly_the_sampled_tokens_in_the_context_they_were_sampled_in(
    history, shared, tmp_path
):
    """An untrained model babbles, so its text seldom encodes back to the tokens that it sampled."""
    profile = PROFILE.but(history_tokens=history, shared_prefixes=shared, prompts_per_step=1, group_size=2)
    agent, env, calls = load_agent(profile.but(max_reply_tokens=5)), make_env("incident"), []
    generate = agent.engine.generate

    def spy(prompts, *rest):
        calls.append((prompts, generate(prompts, *rest)))
        return calls[-1][1]

    agent.engine.generate = spy
    recipe = PooledEpisodes(
        agent, env, Reward(), grpo_config(profile, str(tmp_path), max_completion_length=5)
    )
    trainer = recipe.trainer
    agent.model.train()
    batch = trainer._generate_and_score_completions([{}, {}])
    own = (batch["tool_mask"] * batch["completion_mask"]).bool()
    assert len({rollout.episode.seed for rollout in recipe.rollouts}) == 1 and len(calls) == 12
    assert batch["num_items_in_batch"] == sum(len(reply) for _, replies in calls for reply in replies)

    ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], 1) for x in ("ids", "mask"))
    logps, *_ = trainer._get_per_token_logps_and_entropies(agent.model, ids, mask, own.shape[1])
    ours = torch.autograd.grad(logps.sum(), weights := list(trainable(agent.model).values()))
    total = 0
    for row in range(2):
        turns = [(prompts[row], replies[row]) for prompts, replies in calls]
        assert batch["completion_ids"][row][own[row]].tolist() == [t for _, reply in turns for t in reply]
        tables = [
            agent.model(torch.tensor([p + r])).logits[0, len(p) - 1 : -1].log_softmax(-1) for p, r in turns
        ]
        plain = torch.cat([table[range(len(r)), r] for table, (_, r) in zip(tables, turns, strict=True)])
        torch.testing.assert_close(logps[row][own[row]], plain, atol=1e-4, rtol=0)
        total += plain.sum()
        assert all(len(p) <= len(turns[0][0]) + history + 3 for p, _ in turns)
    torch.testing.assert_close(ours, torch.autograd.grad(total, weights), atol=1e-4, rtol=1e-3)
    assert not logps[~own].any()


def test_history_keeps_the_latest_whole_turns_that_fit():
    env = make_env("building")
    (day,) = collect(env, scripted(env, "teacher"), [0])
    agent = load_agent(PROFILE.but(history_tokens=200))
    messages, bare = (agent.remember(day.system, "now", past) for past in (day.turns, []))
    kept = (len(messages) - 2) // 2
    assert [m["content"] for m in messages[1:-1]] == [
        x for t in day.turns[-kept:] for x in (t.prompt, t.reply)
    ]
    used = len(agent.encode(messages)) - len(agent.encode(bare))
    assert 0 < kept < 12 and 200 - used / kept - 5 < used <= 200


def test_an_episodes_reward_counts_every_turns_form():
    def reward(*replies):
        episode = Episode.start(ENV, 0)
        return Reward().judge_episode(episode, [episode.step(Reply(reply)) for reply in replies]).total

    first, second = (f'{{"door": {lamp}}}' for lamp in Episode.start(ENV, 0).env.lamps)
    assert reward(first, second) == 0.75 / 2 + 0.25
    assert reward(f"Sure! {first}", second) == reward(first, second) - 0.5
    assert reward(first, "") == -1


def test_the_coloured_transcript_shows_a_models_text_as_text(knows_the_format):
    agent = load_agent(PROFILE, knows_the_format)
    (rollout,) = roll_out(agent, [Episode.start(ENV, 0)], 0)
    shown = show_mask(rollout, agent.tokenizer)
    assert [text for own, text in shown.runs if own] == [f"{t.reply}<|end|>" for t in rollout.episode.turns]
    assert "<|" not in shown._repr_html_()


@pytest.mark.parametrize("history", [0, 90, 900])
def test_the_transcript_holds_each_prompt_whole_and_the_system_text_once(history):
    agent, env = load_agent(PROFILE.but(history_tokens=history, max_reply_tokens=2)), make_env("incident")
    (rollout,) = roll_out(agent, [Episode.start(env, 0)], 0)
    text = agent.tokenizer.decode(rollout.transcript()[0])
    assert all(turn.prompt in text for turn in rollout.episode.turns) and text.count(env.system_prompt) == 1


def test_the_fixed_schedule_is_8_easy_6_medium_4_hard_and_then_a_mix():
    stages, rng, rounds = Curriculum(make_env("incident"), "fixed"), random.Random(0), []
    for step in range(20):
        stages.follow(step, 20)
        rounds.append(Counter(stages.draw(rng).task for _ in range(2000)))
    assert [list(tasks) for tasks in rounds[:18]] == [["easy"]] * 8 + [["medium"]] * 6 + [["hard"]] * 4
    shares = [rounds[-1][task] / 2000 for task in stages.envs]
    assert shares == pytest.approx([0.2, 0.3, 0.4, 0.1], abs=0.03)


@pytest.mark.parametrize("groups", ["steps", "episodes"])
def test_the_order_survives_into_the_trainer(groups, monkeypatch):
    seen, generate = [], PromptTrainer._generate

    def spy(trainer, prompts):
        seen.append({prompt[-1]["content"].split()[0] for prompt in prompts})
        return generate(trainer, prompts)

    monkeypatch.setattr(PromptTrainer, "_generate", spy)
    log = train(load_agent(PROFILE.but(groups=groups, curriculum="fixed", steps=8, group_size=2)), Lamps())
    assert seen[:6] == [{"first"}] * 4 + [{"second"}] * 2 and seen[6] | seen[7] == {"second", "third"}
    assert [row["task_first"] for row in log] == [1] * 4 + [0] * 4


@pytest.mark.parametrize(("bar", "stages"), [(0.0, [0, 0, 1, 1, 2, 2, 2]), (1.0, [0] * 7)])
def test_the_adaptive_curriculum_moves_on_only_when_validation_allows(bar, stages):
    profile = PROFILE.but(groups="steps", curriculum="adaptive", promote_at=bar, steps=7, group_size=2)
    log = train(load_agent(profile), Lamps())
    assert [row["stage"] for row in log] == stages and "stage_score" in log[1]


@pytest.mark.parametrize("groups", ["steps", "episodes"])
def test_a_curriculum_resumes_to_the_same_weights(groups, knows_the_format):
    profile, saved = PROFILE.but(groups=groups, curriculum="adaptive", promote_at=0.0, steps=6), []
    whole, resumed = (load_agent(profile, knows_the_format) for _ in range(2))
    log = train(whole, Lamps(), save=lambda state: saved.append(copy.deepcopy(state)))
    train(resumed, Lamps(), resume=saved[0])
    assert all(map(torch.equal, trainable(whole.model).values(), trainable(resumed.model).values()))
    assert any(row["grad_norm"] for row in log[2:])


def test_blended_collection_keeps_each_scripts_name_and_stays_out_of_the_report(tmp_path):
    profile = PROFILE.but(
        strong_share=0.5, noise=0.0, curriculum="fixed", warm_steps=0, steps=1, group_size=2
    )
    run = Run(Lamps(), profile, tmp_path)
    played, report = run.collect(), run.evaluate()
    assert 35 < sum(t.policy == "heuristic" for t in played) < 65 and {t.policy for t in played} > {"teacher"}
    assert all(t.score == 1 for t in played if t.policy == "heuristic")
    assert [t.task for t in played[:75]] == ["first"] * 50 + ["second"] * 25
    assert report["policies"]["trained"]["score"] == report["policies"]["trained"]["valid_rate"] == 0


def test_a_run_collects_as_many_episodes_as_it_began_with(tmp_path):
    played = Run(Lamps(), PROFILE.but(warm_episodes=130), tmp_path).collect()
    assert len({trajectory.seed for trajectory in played}) == 130
    with pytest.raises(CourseError, match="warm_episodes was 130, not 7"):
        Run(Lamps(), PROFILE.but(warm_episodes=7), tmp_path)


def test_settings_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(CourseError, match="supply has no curriculum"):
        Run(make_env("supply"), PROFILE.but(curriculum="fixed"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(CourseError, match="validate_every"):
        PROFILE.but(curriculum="adaptive", validate_every=0)
    with pytest.raises(CourseError, match="Use bitsandbytes"):
        PROFILE.but(backend="unsloth")


def test_a_recipe_changes_only_what_the_profile_leaves_alone(monkeypatch):
    env = Lamps()
    env.recipe = {"steps": 7, "beta": 0.5}
    assert (get_profile("cpu", env).steps, get_profile("dry", env).steps, get_profile("dry", env).beta) == (
        7,
        4,
        0.5,
    )
    monkeypatch.setenv("GRPO_COURSE_STEPS", "9")
    assert get_profile("cpu", env).steps == 9
