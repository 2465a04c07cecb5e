"""The direct recipe's schedule, and its mix of tasks."""

import json
import random
from collections import Counter
from itertools import pairwise

import grpo_course as course
import pytest
from grpo_course.core.curriculum import Curriculum
from grpo_course.training.direct import Direct
from grpo_course.training.playouts import ForkedPlayouts
from toy import Lamp, Lamps


class Enough(Exception):
    pass


@pytest.mark.parametrize(
    ("changes", "rising_steps"),
    [
        ({"steps": 300}, 25),
        ({"minutes": 10}, 25),
        ({"steps": 30}, 10),
        ({"steps": 6}, 5),
        ({"steps": 300, "whitening": False}, 5),
        ({"steps": 300, "decoding": "free"}, 5),
    ],
)
def test_whitened_steps_grow_slowly_but_within_a_third_of_the_run(changes, rising_steps, monkeypatch):
    def stop(recipe, *_):
        raise Enough(recipe.trainer.optimizer.param_groups[0]["lr"])

    monkeypatch.setattr(Direct, "seed_step", stop)
    profile = course.get_profile("dry", recipe="direct", learning_rate=0.01, **changes)
    with pytest.raises(Enough) as first_step:
        course.train(course.load_agent(profile), Lamp())
    assert first_step.value.args[0] == pytest.approx(0.01 / rising_steps)


@pytest.mark.parametrize("mix", [{"first": 0.5, "second": 0.5}, {"first": 1, "second": 2, "third": 4}])
def test_a_deal_gives_each_task_its_share_to_within_a_prompt_and_exactly_on_average(mix):
    env, rng = Lamps(), random.Random(0)
    env.curriculum = (mix,)
    deals = [Curriculum(env, "fixed").deal(8, rng) for _ in range(1000)]
    for task, share in mix.items():
        due = 8 * share / sum(mix.values())
        assert all(abs(deal[task] - due) < 1 for deal in deals)
        assert sum(deal[task] for deal in deals) / 1000 == pytest.approx(due, abs=0.06)


def test_a_mix_is_balanced_by_prompts_though_one_task_has_longer_episodes():
    profile = course.get_profile("dry", curriculum="fixed", steps=4, group_size=2, playout_turns=1)
    log = course.train(course.load_agent(profile), course.make_env("building"))
    assert [row["task_feeder"] for row in log] == [0.25] * 4
    assert [row["task_cost"] for row in log] == [0.25, 0.25, 0, 0]  # none is left from an earlier stage


class Say(course.Action):
    word: str


class Copy(course.Env):
    """Two turns. The legal replies hold the seed, so no other episode's will do, unless it is `plain`."""

    action_schema = Say

    def __init__(self, plain):
        super().__init__()
        self.plain = plain
        self.reset(0)

    def reset(self, seed):
        self.seed, self.said = seed, []
        return f"{seed} begins"

    def reply_schema(self):
        return course.narrow(
            super().reply_schema(), word=[w + str(self.seed) * (not self.plain) for w in "ab"]
        )

    def step(self, reply):
        parsed = self.parse(reply)
        self.said.append(parsed.action["word"][0])
        return course.Step.of(parsed, f"{self.seed} after {self.said[0]}", 0.0, len(self.said) == 2)

    def score(self):
        return 0.0


def play_steps(env, steps):
    """A model that always says the first legal word. Returns its playouts, and each step's prompts."""
    profile = course.get_profile("dry", recipe="direct")
    playouts, rng, prompts = (
        ForkedPlayouts(course.load_agent(profile), Curriculum(env, "none")),
        random.Random(0),
        [],
    )
    for step in range(steps):
        starts = playouts.choose(step, 8, rng)
        words = [start.env.reply_schema()["properties"]["word"]["enum"][0] for start in starts]
        playouts.judge(
            profile.reward(), starts, [[course.Reply(json.dumps({"word": w}))] * 2 for w in words], rng
        )
        prompts.append([start.prompt for start in starts])
    return playouts, prompts


def test_where_recall_has_no_legal_reply_prompts_follow_the_models_own_replies():
    _, prompts = play_steps(Copy(plain=False), 12)
    for before, after in pairwise(prompts[1:]):
        led_to = {prompt.replace("begins", "after a") for prompt in before if "begins" in prompt}
        assert not led_to or led_to & set(after)
    later = Counter(prompt[-1] for step in prompts for prompt in step if "after" in prompt)
    assert later["a"] > 1.5 * later["b"] > 0  # random play alone would give as many of each


def test_where_recall_can_reply_it_alone_finds_the_states():
    playouts, _ = play_steps(Copy(plain=True), 4)
    assert playouts.visits.waiting and not any(visit.sampled for visit in playouts.visits.waiting)
