"""Test an environment against the contract, and say what to fix."""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from pydantic import BaseModel

from grpo_course.checks.doctor import Check
from grpo_course.checks.watchdog import Hung, watching
from grpo_course.core.demonstrations import choose_teachers, demonstrate, to_examples
from grpo_course.core.env import Env, Step
from grpo_course.core.episodes import Episode, Policy, Turn, finish
from grpo_course.core.forks import record_episodes, require_independent_forks
from grpo_course.core.policies import can_sample, repeat, sampled_reply, scripted
from grpo_course.core.replies import Reply, parse_reply, reply_text
from grpo_course.core.rewards import Reward
from grpo_course.engine.constraints import check_schema
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.storage.trajectories import to_line
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import describe

SEEDS = (0, 1, 2, 1_000_000, 2_000_000)
SCHEMAS_TRIED = 20
MOST_TURNS = 1000
START_UP = 60  # seconds for a new process to import the environment
BAD_REPLIES = ("", "not JSON", "{", "[]", "null", '{"no_such_field": NaN}', "\0\U0001f600", "{" * 5000)
SEED_ADVICE = "Draw all chance from `random.Random(seed)`, made in reset, and set every attribute there."


class Broken(Exception):
    """A check failed. The message says what to do."""


def _say(text: str) -> None:
    if "ipykernel" not in sys.modules:  # a notebook shows that it is busy, and paints standard error red
        print(text, file=sys.stderr, flush=True)


def check_env(
    env: Env, name: str | None = None, *, patience: float = 60, progress: Callable[[str], object] = _say
) -> list[Check]:
    """One result for each rule. With the `name` that `make_env` takes, a second process is compared too.

    A call into the environment that lasts `patience` seconds is stopped, and fails its rule.
    """
    if not patience > 0:
        raise CourseError(f"patience must be above 0, not {patience}.")
    rules: dict[str, Callable[[Env], str]] = {"schema": _schema, "episodes": _episodes}
    rules |= {"bad replies": _bad_replies, "seeds": _seeds, "determinism": _determinism, "forks": _forks}
    rules |= {"scripts": _scripts, "records": _records}
    if name:
        rules["processes"] = lambda env: _processes(env, name, patience)
    results = []
    state = random.getstate()
    for number, (title, rule) in enumerate(rules.items(), 1):
        progress(f"Checking {title} ({number} of {len(rules)})")
        try:
            with watching(env, patience, progress):
                detail = rule(env)
            results.append(Check(title, True, detail))
        except Hung as failure:
            results.append(Check(title, False, f"{failure} Look there for an endless loop or wait."))
            break  # the later checks would each wait as long
        except (Broken, CourseError) as failure:
            if all(result.detail != str(failure) for result in results):  # one cause can fail several rules
                results.append(Check(title, False, str(failure)))
        except Exception as failure:  # a user's code can raise anything
            results.append(Check(title, False, f"It raised {describe(failure)}."))
        if title in ("schema", "episodes") and not results[-1].ok:
            break  # every other check would only repeat it
    random.setstate(state)
    return results


def _play(env: Env, seed: int, replies: Sequence[Turn] = ()) -> Episode:
    """A whole episode: of the given turns' replies, or of legal ones that vary."""
    names = ["random"] if can_sample(env) else list(env.scripts())
    policy = scripted(env, names[0]) if names else repeat("a reply")
    if replies:
        policy = repeat(*(turn.reply for turn in replies))
    return _finished(env, seed, policy)


def _finished(env: Env, seed: int, policy: Policy) -> Episode:
    episode = Episode.start(env, seed)
    while not episode.done:
        if len(episode.turns) == MOST_TURNS:
            raise Broken(f"Seed {seed} has not ended after {MOST_TURNS} turns. Set `done` in a Step.")
        episode.step(policy([episode])[0])
    return episode


def _schema(env: Env) -> str:
    schema = getattr(env, "action_schema", None)
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise Broken("Set `action_schema` to a subclass of grpo_course.Action.")
    if not isinstance(getattr(env, "task", None), str):
        raise Broken("It has no `task`. Let `__init__` take `task=None`, and call `super().__init__(task)`.")
    if not can_sample(env):
        return (
            "no `random` baseline, as actions can't be sampled: give each field `examples`, or `ge` and `le`"
        )
    return ", ".join(schema.model_fields)


def _episodes(env: Env) -> str:
    record_episodes(env)  # marks it as live if it can't be copied, as a run does
    first = env if env.live else env.fork()
    if not isinstance(prompt := first.reset(0), str):
        raise Broken(f"`reset` must return the first prompt as text, not {prompt!r}.")
    if not isinstance(step := first.step(_opening(first)), Step) or not isinstance(step.prompt, str):
        raise Broken(f"`step` must return a grpo_course.Step whose prompt is text, not {step!r}.")
    played = [_play(env, seed) for seed in SEEDS]
    for episode in played:
        _ranges(episode)
    _constraints(env, played[0])
    if not any(turn.valid for episode in played for turn in episode.turns):
        raise Broken(f"No sampled action was valid ({played[0].turns[0].error}). Mend the schema or `step`.")
    return f"{len(played)} ended, with rewards and scores in range"


def _constraints(env: Env, played: Episode) -> None:
    """A run asks for the reply's schema at every turn, and compiles it."""
    episode = Episode.start(env, played.seed)
    for turn in list(played.turns[:SCHEMAS_TRIED]):
        if (schema := episode.call(episode.env.reply_schema)) is not None:
            check_schema(schema)
        if episode.step(turn.said).done:
            break


def _opening(env: Env) -> str:
    return sampled_reply(env, random.Random(0)) if can_sample(env) else "a reply"


def _ranges(episode: Episode) -> None:
    try:
        for turn in episode.turns:
            episode.env.scaled(turn.reward)
    except CourseError as failure:
        raise Broken(f"{failure} Mend the reward, or set `reward_range`.") from None
    episode.score()


def _bad_replies(env: Env) -> str:
    if isinstance(env, PromptsEnv) and env.grades_every_reply:
        _ranges(_finished(env, 0, repeat("")))
        return "the reward function grades an empty reply, as in TRL, and raises nothing"
    for reply in BAD_REPLIES if can_sample(env) else BAD_REPLIES[:1]:
        episode = Episode.start(env, 0)
        try:
            while not episode.done and len(episode.turns) < (MOST_TURNS if not reply else 1):
                episode.step(Reply(reply))
        except Exception as failure:
            raise Broken(
                f"The reply {reply[:30]!r} raised {describe(failure)}. Use `self.parse(reply)`, "
                "whose `action` is None for a bad one."
            ) from None
        # Where every field is optional, any object is an action.
        if episode.turns[0].valid and parse_reply(reply, env.action_schema).action is None:
            raise Broken(f"The reply {reply[:30]!r} passed as valid. Return `Step.of(parsed, ...)`.")
        if not reply and not episode.done:
            raise Broken("Invalid replies never end the episode. Let each one use up a turn.")
        _ranges(episode)
    return "each is invalid, wastes its turn and raises nothing"


def _seeds(env: Env) -> str:
    first = _play(env, 0).turns
    if all(_play(env, seed, first).turns == first for seed in range(1, 12)):
        raise Broken(f"Twelve seeds gave one and the same episode, so no test could be unseen. {SEED_ADVICE}")
    return "different seeds give different episodes"


def _determinism(env: Env) -> str:
    for seed in SEEDS:
        random.seed(1)
        first = _play(env, seed)
        random.seed(2)
        used = _play(env, seed + 1).env  # what a reset forgets to clear shows only in a used environment
        _same(first, _play(used, seed, first.turns), f"when it was played again. {SEED_ADVICE}")
    return "the same seed and replies give the same episode"


def _forks(env: Env) -> str:
    require_independent_forks(env)
    if env.live:
        return "it is live, so it plays one episode at a time and is never forked"
    return "playing a fork leaves the episode as it was"


def _scripts(env: Env) -> str:
    """A run plays every script as a baseline, imitates one, and may look ahead with another."""
    for name in env.scripts():
        try:
            episode = _finished(env, 0, scripted(env, name))
        except CourseError as failure:
            raise Broken(f"The script {name!r} failed: {failure}") from None
        _ranges(episode)
        if name == "teacher" and not any(turn.valid for turn in episode.turns):
            raise Broken(
                f"No reply of `teacher` was valid ({episode.turns[0].error}), so none can be imitated."
            )
    if env.continuation and env.continuation not in env.scripts():
        raise Broken(f"`continuation` is {env.continuation!r}, which `scripts()` doesn't return.")
    for plan in env.blind_plans():
        if not (isinstance(plan, list | tuple) and [reply_text(action) for action in plan]):
            raise Broken(f"Each of `blind_plans()` must be a list of one or more actions, not {plan!r}.")
    if not env.live:
        episode = Episode.start(env, 0)
        Reward()(episode, Reply(_opening(episode.env)))
        if teachers := choose_teachers(env, {"teacher": 1}):
            noise = env.recipe.get("noise", 0.5) if can_sample(env) else 0.0
            for example in to_examples(env, demonstrate(env, teachers, noise, episodes=1), noise)[:1]:
                example.possible_replies(random.Random(0))
    return f"{', '.join(env.scripts())} played to the end" if env.scripts() else "there are none"


def _records(env: Env) -> str:
    """Invalid replies are tried too: an untrained model gives them, and a metric may then divide by 0."""
    for seed in SEEDS:
        to_line(finish([_play(env, seed)], repeat(""))[0])
    to_line(finish([_finished(env, 0, repeat(""))], repeat(""))[0])
    return "episodes can be saved and read back"


def _same(first: Episode, second: Episode, when: str) -> None:
    if first.turns != second.turns or first.score() != second.score():
        pairs = enumerate(zip(first.turns, second.turns, strict=False), 1)
        where = next((f"turn {number}" for number, (a, b) in pairs if a != b), "its end")
        raise Broken(f"Seed {first.seed} changed at {where} {when}")


def _processes(env: Env, name: str, patience: float) -> str:
    started = time.monotonic()
    turns = _play(env, 0).turns
    limit = START_UP + patience + 2 * (time.monotonic() - started)
    command = [sys.executable, "-m", "grpo_course", "play", name, "--json", "--seed=0"]
    command += ["--task", env.task] if env.task != env.tasks[0] else []
    for hashing in ("1", "2"):
        said = "".join(f"{turn.reply}\n" for turn in turns)
        variables = os.environ | {"PYTHONHASHSEED": hashing}
        try:
            done = subprocess.run(
                command, input=said, capture_output=True, text=True, env=variables, timeout=limit
            )
        except subprocess.TimeoutExpired:
            raise Broken(f"A new process had not loaded it and played seed 0 after {limit:.0f} s.") from None
        if done.returncode:
            raise Broken(f"It failed in a new process: {done.stderr[-300:]}")
        lines = list(map(json.loads, done.stdout.splitlines()))
        played = [(before["prompt"], after["reward"]) for before, after in pairwise(lines)]
        if played != [(turn.prompt, turn.reward) for turn in turns]:
            raise Broken(
                "Another process played another episode. Sort every set, and don't use `hash` or the time."
            )
    return "other processes play the same episode"
