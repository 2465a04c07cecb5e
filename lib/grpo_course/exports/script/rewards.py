"""How a script calls each of a run's reward functions. None is edited: one that TRL can't call is wrapped."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from grpo_course.core.capabilities import Conversational
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.envs import scorers
from grpo_course.exports.script.files import Files
from grpo_course.support.trl_rewards import LOGGERS, TrlReward, is_trl_form
from grpo_course.support.user_code import load_function, split_weight


@dataclass(frozen=True)
class Function:
    name: str  # in the script
    wrapper: str | None  # the name of the function that TRL calls in its place
    weight: float
    form: str  # "trl", "row" for (reply, row), or "episode" for (episode, reply)
    takes_text: bool = False
    is_async: bool = False
    only: tuple[str, ...] | None = None  # the arguments that it takes, if it has no **kwargs
    logs: bool = False  # it names one of TRL's logging functions


def scorer(entry: str, env: Env, files: Files, rolled_out: bool) -> Function:
    """From `--score`. With `rolled_out`, TRL's own prompts and completions are not the ones to judge."""
    return _function(entry, "row", env, files, rolled_out)


def term(entry: str, env: Env, files: Files, rolled_out: bool) -> Function:
    """From `--reward`."""
    return _function(entry, "episode", env, files, rolled_out)


def _function(entry: str, plain_form: str, env: Env, files: Files, rolled_out: bool) -> Function:
    address, weight = split_weight(entry.strip())
    if address in scorers.SCORERS:
        name = files.import_ours(scorers, address)
        return Function(name, files.new_name(f"{name}_reward"), weight, "row")
    name = files.import_theirs(address)
    function = load_function(address)
    if not is_trl_form(function):
        return Function(name, files.new_name(f"{name}_reward"), weight, plain_form)
    takes_text, columns = _try_out(function, env)
    parameters = inspect.signature(function).parameters
    offered = {"prompts", "completions", "completion_ids", *LOGGERS, *columns}
    takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    only = None if takes_all else tuple(name for name in parameters if name in offered)
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    fits = takes_all and not (takes_text or is_async or rolled_out)
    wrapper = None if fits else files.new_name(f"{name}_reward")
    logs = not LOGGERS.keys().isdisjoint(parameters)
    return Function(name, wrapper, weight, "trl", takes_text, is_async, only, logs)


def _try_out(function: Callable[..., Any], env: Env) -> tuple[bool, Collection[str]]:
    """Call it as the run did, to learn whether it was given text or messages. Also, the columns it gets."""
    episode = Episode.start(env, 0)
    row = episode.env.dataset_row() if isinstance(episode.env, Conversational) else {}
    caller = TrlReward(function)
    caller([episode.messages()], [[{"role": "assistant", "content": "1"}]], [()], [row])
    return not caller.as_messages, row.keys()
