"""The options that several commands share, and the environment and profile that they ask for."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import grpo_course as course
from grpo_course.core.env import Env
from grpo_course.envs import BUILT_IN
from grpo_course.envs.sources import Source
from grpo_course.settings.profiles import PROFILES, SETTINGS, Profile, from_text
from grpo_course.storage.run_folder import RunFolder
from grpo_course.support.credentials import contains_placeholder, parse_value, restore_secrets
from grpo_course.support.errors import CourseError

Print = Callable[[object], None]
Add = Callable[[str, Callable[[Any, Print], int], str], argparse.ArgumentParser]  # name, command, help
FLAGS = tuple(name for name, own in SETTINGS.items() if own.flag)
MODEL_FLAGS = ("model", "learning_rate", "group_size", "lora_rank", "max_reply_tokens")
SERVER_FLAGS = ("timeout", "max_turns", "reward_range", "schema")
FULL = {"full_finetuning": True, "warm_learning_rate": 1e-4, "learning_rate": 1e-5}


def add_environment(parser: argparse.ArgumentParser) -> None:
    kinds = "file.py:Class, gym:ID, reasoning-gym:NAME, textarena:ID, a server's address, or a dataset"
    parser.add_argument("env", metavar="ENV", help=f"{', '.join(BUILT_IN)}, {kinds}")
    parser.add_argument("--task", help="default: the environment's first; eval also takes `all`")
    about = "an option for the environment; repeat it for more"
    parser.add_argument("--env-arg", action="append", default=[], metavar="KEY=VALUE", help=about)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt, in place of the environment's")
    rows = parser.add_argument_group("for a file or dataset of prompts")
    about = (
        "number, exact, choice, math, or FILE.py:NAME taking (reply, row) or in TRL's form; "
        "repeat it for more rewards, and the verdict uses the first"
    )
    rows.add_argument("--score", action="append", default=[], metavar="SCORER[=WEIGHT]", help=about)
    rows.add_argument("--prompt-column", metavar="NAME", help="default: prompt")
    rows.add_argument("--answer-column", metavar="NAME", help="for a ready scorer (default: answer)")
    about = "a typed function that the model may call; repeat it for more"
    rows.add_argument("--tool", action="append", default=[], metavar="FILE.py:NAME", help=about)
    remote = parser.add_argument_group("for a server's address (a token goes in OPENENV_TOKEN)")
    remote.add_argument("--timeout", type=float, metavar="SECONDS", help="for one request (default: 60)")
    about = "end an episode that the server doesn't (default: 1000, or 200 if it ends none)"
    remote.add_argument("--max-turns", type=int, help=about)
    remote.add_argument("--reward-range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of one step")
    remote.add_argument("--schema", metavar="FILE", help="the action's JSON Schema, if none is published")


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """--profile and --set, and the flag that each of these settings declares."""
    parser.add_argument(
        "--profile", choices=PROFILES, help="default: GRPO_COURSE_PROFILE, or by the hardware"
    )
    about = "change a setting; docs/reference.md lists them"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=about)
    length = parser.add_mutually_exclusive_group() if "steps" in names else parser
    for name in names:
        own = SETTINGS[name]
        (length if name in ("steps", "minutes") else parser).add_argument(
            own.flag, dest=name, type=type(own.default), choices=own.choices or None, help=own.help
        )
    if "model" in names:
        about = "an option of TRL's GRPOConfig, such as loss_type=dr_grpo; repeat it for more"
        parser.add_argument("--trl", action="append", metavar="KEY=VALUE", help=about)
        parser.add_argument("--full", action="store_true", help=SETTINGS["full_finetuning"].help)


def add_rewards(parser: argparse.ArgumentParser) -> None:
    about = "add a reward function (episode, reply), or one in TRL's form; repeat it for more"
    parser.add_argument("--reward", action="append", metavar="FILE.py:NAME[=WEIGHT]", help=about)


def summary(report: dict[str, Any]) -> str:
    return f"{course.report_table(report).to_string()}\n{course.verdict_text(report)}"


def print_checks(checks: Sequence[Any], args: Any, out: Print) -> int:
    out(json.dumps({"checks": list(map(asdict, checks))}) if args.json else "\n".join(map(str, checks)))
    return 0 if all(check.ok for check in checks) else 1


def chosen_env(args: Any, any_task: bool = False) -> Env:
    task = None if args.task == "all" and any_task else args.task
    options = {name: value for name in SERVER_FLAGS if (value := getattr(args, name)) is not None}
    env_args = _get_env_args(args)
    if args.system is not None and args.task == "all":
        raise CourseError("Each task has its own system prompt, so --system needs one task.")
    columns = {name: value for name in ("prompt_column", "answer_column") if (value := getattr(args, name))}
    return Source(args.env, task, env_args, options, args.system, args.score, args.tool, columns).make()


def _get_env_args(args: Any) -> dict[str, Any]:
    """Parse --env-arg. Request each secret that is given as a placeholder, or that a resume omits."""
    pairs = _pairs("--env-arg", args.env_arg, "is_slippery=false")
    env_args = {name: parse_value(text) for name, text in pairs.items()}
    if hasattr(args, "out") and Path(args.out, "run.json").is_file():
        stored_args = RunFolder(args.out).record.get("source", {}).get("env_args", {})
        env_args = {
            name: value for name, value in stored_args.items() if contains_placeholder(value)
        } | env_args
    return restore_secrets(env_args)


def _pairs(flag: str, given: Sequence[str], example: str) -> dict[str, str]:
    for text in given:
        if "=" not in text:
            raise CourseError(f"{flag} takes NAME=VALUE, such as {example}, not {text!r}.")
    return {name.strip(): value.strip() for name, _, value in (text.partition("=") for text in given)}


def chosen_profile(args: Any, env: Env | None = None) -> Profile:
    return course.get_profile(args.profile, env, **settings(args))


def settings(args: Any) -> dict[str, Any]:
    """Flags win over environment variables, and --set wins over both."""
    flags = {
        name: value for name in (*FLAGS, "signal_check") if (value := getattr(args, name, None)) is not None
    }
    if getattr(args, "reward", None):
        flags["rewards"] = ",".join(args.reward)
    if getattr(args, "trl", None):
        flags["trl"] = {
            k: parse_value(text) for k, text in _pairs("--trl", args.trl, "loss_type=dr_grpo").items()
        }
    typed = from_text(_pairs("--set", args.set, "beta=0.1"))
    if "steps" in typed:
        flags.pop("minutes", None)
    return (FULL if getattr(args, "full", False) else {}) | flags | typed
