"""Verify that an environment's forks are independent, before any score depends on that.

Episodes are played side by side, and replies are tried on forks. State that a deep copy leaves shared, such
as a class attribute or the `random` module, would let one episode change another's rewards.
"""

import inspect
import pickle
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import numpy as np

from grpo_course.core.env import Env, ForkError
from grpo_course.core.replies import reply_text
from grpo_course.core.schemas import made_legal
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import blame

MIN_EPISODES, MAX_EPISODES = 2, 12
MAX_TURNS = 50
RECORDING_SECONDS = 0.5  # a slow environment gets fewer episodes
CONFIRMATION_COUNT = 5  # repeats of a mismatch, which rule out noise from the clock or the operating system
STATE_TYPES = (dict, list, set, deque, str, int, float, tuple, np.ndarray, SimpleNamespace)
Recordings = dict[int, list[str]]  # each seed's replies


def validate_forks(env: Env) -> Env:
    """Mark a user's environment as live if it can't be copied, and raise if its forks share state."""
    if _list_user_classes(env) and not env.has_validated_forks:
        require_independent_forks(env)
        env.has_validated_forks = True
    return env


def require_independent_forks(env: Env) -> None:
    """Raise if interleaving episodes and forks changes their outcomes, or a shared variable tracks one."""
    with _preserve_global_generators():
        recordings = record_episodes(env)
        if env.live or (cause := _find_shared_state(env, recordings)) is None:
            return
    advice = "Keep episode state on `self`, set in reset, and draw from `random.Random(seed)`"
    if type(env).fork is not Env.fork:
        advice = "Make `fork` copy all that `reset` and `step` change, random generators too, or remove it"
    raise CourseError(
        f"Forks of {type(env).__name__} share state ({cause}), so one episode would change another's score. "
        f"{advice}. Or set `live = True`, which plays one episode at a time."
    )


def record_episodes(env: Env, max_turns: int = MAX_TURNS) -> Recordings:
    """Record the replies of scripts and random play. Marks `env` as live if a state can't be deep-copied."""
    recordings: Recordings = {}
    deadline = time.monotonic() + RECORDING_SECONDS
    for seed in range(0 if env.live else MAX_EPISODES):
        if seed >= MIN_EPISODES and (not max_turns or time.monotonic() > deadline):
            break
        replies = recordings[seed] = []
        try:
            for state in _iterate_states(fork_env(env), seed, replies, max_turns):
                fork_env(state)
        except ForkError as error:
            env.live = True
            note = f"{env.name} can't be forked ({error.__cause__}), so it plays one episode at a time."
            env.note = f"{env.note} {note}".strip()
            break
    return recordings


def fork_env(env: Env) -> Env:
    """Call `env.fork()`, and attribute an exception in a user's override to it."""
    try:
        return env.fork()
    except CourseError:
        raise
    except Exception as error:
        raise blame(error, f"`fork` of {type(env).__name__}", "when it was called") from error


def _iterate_states(env: Env, seed: int, replies: list[str], max_turns: int) -> Iterator[Env]:
    """Play one episode, appending to `replies`. Odd seeds follow a script, as random play may score 0."""
    rng = random.Random(seed)
    with suppress(Exception):  # the environment's own error is reported where it is really played
        env.reset(seed)
        yield env
        scripts = list(env.scripts().values()) if max_turns and seed % 2 else []
        for _ in range(max_turns):
            action = scripts[seed // 2 % len(scripts)](env) if scripts else sample_probe_action(env, rng)
            replies.append(reply_text(action))
            is_done = env.step(replies[-1]).done
            yield env
            if is_done:
                return


def sample_probe_action(env: Env, rng: random.Random) -> dict[str, Any] | str:
    """Return a random action that constrained decoding could produce, as `step` may handle no other."""
    try:
        return made_legal(env.sample_action(rng), env.reply_schema(), rng.choice)
    except CourseError:  # the action is free text, or has strings whose values only `narrow` lists
        return made_legal({}, env.reply_schema(), rng.choice) or str(rng.randrange(10))


def _find_shared_state(env: Env, recordings: Recordings) -> str | None:
    """Return a description of the shared state, or None if there is none."""

    if episode_variables := _list_episode_variables(env, list(recordings)):
        return ", ".join(episode_variables)
    initial_values = _snapshot_variables(env)
    changed_names = set[str]()

    def replay_all(is_interleaved: bool, is_reseeded: bool) -> list[tuple[str | None, ...]]:
        episodes = [_replay(env, *recording, is_interleaved, is_reseeded) for recording in recordings.items()]
        outcomes = list(zip_longest(*(episodes if is_interleaved else map(list, episodes))))
        changed_names.update(name for name, _ in _snapshot_variables(env).items() - initial_values.items())
        return outcomes

    # An environment may ignore its seed. Reseeding the global generators for each call makes it comparable.
    for is_reseeded in (False, True):
        expected = replay_all(False, is_reseeded)
        if replay_all(True, is_reseeded) == expected:
            return None
        repeats = range(CONFIRMATION_COUNT)
        if all(replay_all(False, is_reseeded) == expected for _ in repeats):
            if any(replay_all(True, is_reseeded) == expected for _ in repeats):
                return None
            if not is_reseeded and replay_all(True, True) == replay_all(False, True):
                return "the global generator of `random` or `numpy.random`"
            return ", ".join(sorted(changed_names)) or "an object that `fork` does not copy"
    # No replay is reproducible. An integer may only count episodes, but a container accumulates their state.
    variables = _collect_variables(env)
    return ", ".join(sorted(name for name in changed_names if type(variables[name]) is not int)) or None


def _replay(env: Env, seed: int, replies: list[str], is_forking: bool, is_reseeded: bool) -> Iterator[str]:
    """Yield each call's outcome. With `is_forking`, replies are also tried on forks, as in training."""
    try:
        env = env.fork()
        if is_reseeded:
            _seed_global_generators(seed * (MAX_TURNS + 1))
        yield env.reset(seed)
        for turn, reply in enumerate(replies, 1):
            if is_forking:
                for trial_reply in (reply, ""):
                    with suppress(Exception):
                        env.fork().step(trial_reply)
                env = env.fork()
            if is_reseeded:
                _seed_global_generators(seed * (MAX_TURNS + 1) + turn)
            step = env.step(reply)
            yield repr((step.prompt, step.reward, step.done))
            if step.done:
                yield repr(env.score())
                return
    except Exception as error:
        yield type(error).__name__


def _list_episode_variables(env: Env, seeds: list[int]) -> list[str]:
    """Shared variables whose value is a function of the latest seed. A cache or a counter is not one.

    This finds a shared answer that no recorded reply happens to match.
    """
    snapshots = []
    for seed in [*seeds, seeds[0]]:
        _seed_global_generators(seed)
        with suppress(Exception):
            env.fork().reset(seed)
        snapshots.append(_snapshot_variables(env))
    first, *others, last = snapshots
    return [
        name
        for name, value in first.items()
        if last.get(name) == value and any(other.get(name) != value for other in others)
    ]


def _list_user_classes(env: Env) -> list[type]:
    return [kind for kind in type(env).__mro__[:-2] if not kind.__module__.startswith("grpo_course.")]


def _collect_variables(env: Env) -> dict[str, Any]:
    """Return a user's class attributes, and the globals that the methods and their helpers name."""
    pending = [
        (f"{kind.__name__}.{name}", value)
        for kind in _list_user_classes(env)
        for name, value in vars(kind).items()
    ]
    modules = {kind.__module__ for kind in _list_user_classes(env)}
    variables, visited_functions = {}, set()
    while pending:
        name, value = pending.pop()
        if inspect.isfunction(value) and value.__module__ in modules and value not in visited_functions:
            visited_functions.add(value)
            pending += [(key, value.__globals__.get(key)) for key in value.__code__.co_names]
        elif (isinstance(value, STATE_TYPES) or type(value).__module__ in modules) and "__" not in name:
            variables[f"`{name}`"] = value
    return variables


def _snapshot_variables(env: Env) -> dict[str, int]:
    snapshot = {}
    for name, value in _collect_variables(env).items():
        with suppress(Exception):  # an unpicklable value is left to the comparison of replays
            snapshot[name] = hash(pickle.dumps(value))
    return snapshot


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def _preserve_global_generators() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
