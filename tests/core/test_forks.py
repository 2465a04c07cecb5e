"""Scores are right or the run stops and names the cause, and `check_env` agrees with the run."""

import random
import sqlite3
import threading
from typing import ClassVar, Literal

import grpo_course as course
import numpy as np
import pytest
from grpo_course import CourseError, Step

module_state = {}


class Pick(course.Action):
    side: Literal[0, 1]


class Coin(course.Env):
    """Three turns. Subclasses replace the storage of the correct side, or its generator."""

    action_schema = Pick

    def reset(self, seed):
        self.rng, self.turn_count = random.Random(seed), 0
        return self.show_side()

    def draw_side(self):
        return self.rng.randrange(2)

    def show_side(self):
        self.side = self.shown_side = self.draw_side()
        return f"side {self.side}"

    def step(self, reply):
        parsed = self.parse(reply)
        reward = float(parsed.action == {"side": self.side})
        self.turn_count += 1
        return Step.of(parsed, self.show_side(), reward, self.turn_count == 3)

    def scripts(self):
        return {"heuristic": lambda env: {"side": env.shown_side}}


class ClassDictionary(Coin):
    state: ClassVar = {}
    side = property(lambda self: self.state["side"], lambda self, side: self.state.update(side=side))


class UnseededClassDictionary(ClassDictionary):
    def draw_side(self):
        self.state["nonce"] = random.SystemRandom().random()
        return random.SystemRandom().randrange(2)


class UnguessableAnswer(Coin):
    def reset(self, seed):
        module_state["answer"] = f"word {seed}"
        return super().reset(seed)

    def step(self, reply):
        return Step.of(self.parse(reply), "", float(reply == module_state["answer"]), True)


class AccumulatingHistory(Coin):
    history: ClassVar = []

    def draw_side(self):
        self.history.append(0)
        return random.Random(len(self.history)).randrange(2)


class GlobalGenerator(Coin):
    def reset(self, seed):
        random.seed(seed)
        return super().reset(seed)

    def draw_side(self):
        return random.randrange(2)


class NumpyGenerator(Coin):
    def reset(self, seed):
        np.random.seed(seed)
        return super().reset(seed)

    def draw_side(self):
        return np.random.randint(2)


class CapturedGenerator(Coin):
    def reset(self, seed):
        rng = random.Random(seed)
        self.draw_side = lambda: rng.randrange(2)
        return super().reset(seed)


class LazyConnection(Coin):
    connection = None

    def step(self, reply):
        self.connection = self.connection or sqlite3.connect(":memory:")
        return super().step(reply)


class EagerLock(Coin):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class LiveClassDictionary(ClassDictionary):
    live = True


class CacheAndCounter(Coin):
    cache: ClassVar = {}
    reset_count = 0

    def reset(self, seed):
        CacheAndCounter.reset_count += 1
        self.cache.setdefault(seed, str(seed))
        return super().reset(seed)


class Unseeded(Coin):
    def draw_side(self):
        return random.randrange(2)


class SystemEntropy(Coin):
    def draw_side(self):
        return random.SystemRandom().randrange(2)


def get_failed_checks(env):
    return {check.name: check.detail for check in course.check_env(env, progress=str) if not check.ok}


def collect_heuristic_scores(env):
    return {played.score for played in course.collect(env, course.scripted(env, "heuristic"), range(20))}


@pytest.mark.parametrize(
    ("env_class", "cause"),
    [
        (ClassDictionary, "ClassDictionary.state"),
        (UnseededClassDictionary, "ClassDictionary.state"),
        (UnguessableAnswer, "module_state"),
        (AccumulatingHistory, "AccumulatingHistory.history"),
        (GlobalGenerator, "global generator"),
        (NumpyGenerator, "global generator"),
        (CapturedGenerator, "`fork` does not copy"),
    ],
)
def test_shared_state_is_named_by_run_collect_and_check(env_class, cause, tmp_path):
    with pytest.raises(CourseError, match=cause):
        course.Run(env_class(), course.get_profile("dry"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(CourseError, match=cause):
        collect_heuristic_scores(env_class())
    assert cause in get_failed_checks(env_class())["forks"]


@pytest.mark.parametrize("env_class", [LazyConnection, EagerLock, LiveClassDictionary])
def test_uncopyable_environment_passes_check_and_scores_correctly(env_class):
    assert get_failed_checks(env_class()) == {}
    assert collect_heuristic_scores(env := env_class()) == {1} and env.live


def test_constant_search_accepts_an_uncopyable_environment():
    env = EagerLock()
    assert len(course.collect(env, course.scripted(env, "constant"), range(3))) == 3


def test_lazily_opened_connection_trains(tmp_path):
    course.Run(LazyConnection(), course.get_profile("dry", steps=1), tmp_path).train()
    assert len(course.load_log(tmp_path)) == 1


@pytest.mark.parametrize("env_class", [Coin, CacheAndCounter, Unseeded, SystemEntropy])
def test_independent_forks_are_accepted(env_class):
    assert collect_heuristic_scores(env := env_class()) == {1} and not env.live


def test_resource_opened_after_validation_raises_course_error():
    episode = course.Episode.start(Coin(), 0)
    episode.env.lock = threading.Lock()
    with pytest.raises(CourseError, match=r"_thread\.lock.*live = True"):
        episode.fork()
