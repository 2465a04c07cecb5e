"""The part of a script that is about an environment: how to make it, who plays on, and what a reply earns."""

import json
import random
from pathlib import Path
from typing import Any

from grpo_course.core.capabilities import Conversational, HearsReplies
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.holdout import get_holdout, get_split_seeds, sample_train_seed
from grpo_course.core.policies import can_sample
from grpo_course.engine import constraints
from grpo_course.envs import is_address
from grpo_course.envs.sources import Source
from grpo_course.exports.script import rewards
from grpo_course.exports.script.files import Expression, Files
from grpo_course.settings.profiles import Profile
from grpo_course.support.credentials import contains_placeholder, get_variable_name
from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_text

MIN_TRAIN_SEEDS = 2_000  # in seeds.json, which must cover the training cases


def describe(env: Env, source: Source, profile: Profile, files: Files) -> dict[str, Any]:
    first = Episode.start(env, 0).env
    constrained = profile.decoding == "constrained" and first.reply_schema() is not None
    functions = [
        rewards.term(entry, env, files, True) for entry in filter(str.strip, profile.rewards.split(","))
    ]
    if env.live and (odd := [function.name for function in functions if function.form == "episode"]):
        raise CourseError(
            f"A script shows {odd[0]} its state by playing the episode again, and {env.name} can't do that. "
            "Write the function in TRL's form, f(prompts, completions, **kwargs), and run again."
        )
    server = dict(source.server)
    if schema := server.pop("schema", None):
        files.add_text("action_schema.json", read_text(Path(schema)))
    own_class = ".py:" in source.env and not is_address(source.env)
    # Without its reward model, a run that paid for nothing else is left with the score.
    unpaid = profile.learned_weight and not (profile.step_weight or profile.final_weight)
    return {
        "functions": functions,
        "source": source,
        "env_args": {name: _replace_secret(name, value) for name, value in source.env_args.items()},
        "tools": {},
        "needs_math_verify": False,
        "own_class": files.import_theirs(source.env) if own_class else None,
        "takes_task": source.task not in (None, env.tasks[0]),
        "server": server if is_address(source.env) else None,
        "server_schema": bool(schema),
        "constrained": constrained,
        "vocabulary": files.import_ours(constraints, "Vocabulary") if constrained else None,
        "teachers": _teachers(env, profile),
        "script": env.continuation if profile.continuation == "script" else None,
        "guesses": profile.continuation != "script",
        "can_sample": can_sample(env),
        "live": env.live,
        "whole_episodes": env.live or profile.groups == "episodes",
        "conversational": isinstance(env, Conversational),
        "hears": isinstance(env, HearsReplies),
        "has_penalties": bool(env.penalties),
        "final_weight": 1.0 if unpaid else profile.final_weight,
    }


def add_holdout_seeds(env: Env, profile: Profile, test_count: int, files: Files) -> bool:
    """If the seed ranges of `env` share cases, add seeds.json with the run's partition, and return True."""
    if not ((holdout := get_holdout(env)) and holdout.hash_threshold):
        return False
    rng = random.Random(0)
    train_count = max(MIN_TRAIN_SEEDS, profile.steps * profile.prompts_per_step)
    seeds = {
        "train": [sample_train_seed(env, rng) for _ in range(train_count)],
        "test": list(get_split_seeds(env, "test", test_count)),
    }
    files.add_text("seeds.json", json.dumps(seeds))
    return True


def _replace_secret(name: str, value: Any) -> Any:
    """Return `value`, or for a redacted one, code that reads it from an environment variable."""
    if not contains_placeholder(value):
        return value
    lookup = f'os.environ["{get_variable_name(name)}"]'
    return Expression(lookup if isinstance(value, str) else f"json.loads({lookup})")


def _teachers(env: Env, profile: Profile) -> dict[str, float]:
    """The scripts to imitate, if the warm start was no more than that. Any other is carried as weights."""
    shares = {name: share for name, share in profile.teachers().items() if share}
    scripted = profile.warm_steps and not (profile.transcripts or profile.warm_from or env.live)
    return shares if scripted and shares.keys() <= env.scripts().keys() and can_sample(env) else {}
