"""Find an environment: by name, as `path/to/file.py:Class`, in another library, or by a server's address."""

import importlib
import inspect
from pathlib import Path
from typing import Any

from grpo_course.core.env import Env
from grpo_course.core.forks import record_episodes
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import blame, load_object

BUILT_IN = {
    "building": "BuildingEnv",
    "incident": "IncidentEnv",
    "supply": "SupplyEnv",
    "origami": "OrigamiEnv",
    "diplomacy": "DiplomacyEnv",
}
OUTSIDE = {  # prefix: module, class
    "gym": ("gym", "GymEnv"),
    "reasoning-gym": ("reasoning", "ReasoningEnv"),
    "textarena": ("text_games", "TextArenaEnv"),
}


def is_address(name: str) -> bool:
    return name.startswith(("http://", "https://", "ws://", "wss://"))


def is_outside(name: str) -> bool:
    return name.partition(":")[0] in OUTSIDE and ":" in name


def make_env(name: str, task: str | None = None, **options: Any) -> Env:
    """Build the environment for a task (its default one if None). Call `reset(seed)` to start it.

    `options` go to its class, to the library that it is from, or with each reset to a server.
    """
    env = _find(name, task, options)
    file, _, kind = name.rpartition(":")
    whole = f"{Path(file).resolve()}:{kind}" if file.endswith(".py") else name
    env.made_from = {"env": whole, "task": task, "env_args": options}
    return env


def _find(name: str, task: str | None, options: dict[str, Any]) -> Env:
    if name in BUILT_IN:
        return _build(getattr(importlib.import_module(f"{__name__}.{name}"), BUILT_IN[name]), task, options)
    if is_address(name):
        from grpo_course.remote.client import connect

        return connect(name, task, reset_args=options)
    if is_outside(name):
        prefix, _, own = name.partition(":")
        if task not in (None, "default"):
            raise CourseError(f"{name} has no task {task!r}. Configure it with --env-arg KEY=VALUE.")
        module, kind = OUTSIDE[prefix]
        return getattr(importlib.import_module(f"{__name__}.{module}"), kind)(own, **options)
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py"):
        raise CourseError(
            f"Unknown environment {name!r}. Use {', '.join(BUILT_IN)}, path/to/file.py:Class, "
            "gym:ID, reasoning-gym:NAME, textarena:ID, a server's address such as http://127.0.0.1:8000, "
            "or a dataset with --score."
        )
    found = load_object(name)
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise CourseError(f"{file} defines no subclass of grpo_course.Env named {class_name!r}.")
    if inspect.isabstract(found):
        raise CourseError(f"{class_name} must define: {', '.join(sorted(found.__abstractmethods__))}.")
    env = _build(found, task, options)
    if not hasattr(env, "action_schema"):
        raise CourseError(f"{class_name} must define action_schema.")
    if found.fork is Env.fork:
        record_episodes(env, max_turns=0)  # marks it as live if it can't be copied; `step` is not called yet
    return env


def _build(kind: Any, task: str | None, options: dict[str, Any]) -> Env:
    given = [] if task is None else [task]
    try:
        inspect.signature(kind.__init__).bind(None, *given, **options)
    except TypeError as failure:
        raise CourseError(f"Can't make {kind.__name__} with these --env-arg options: {failure}.") from None
    try:
        env = kind(*given, **options)
    except Exception as failure:  # a user's code can raise anything
        raise blame(failure, kind.__name__, "as it was made") from failure
    env.made_with = options
    return env
