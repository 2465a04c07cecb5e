"""The `run` command."""

import json
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import grpo_course as course
from grpo_course.cli.inspecting import show_comparison
from grpo_course.cli.options import (
    FLAGS,
    Add,
    Print,
    add_environment,
    add_rewards,
    add_settings,
    chosen_env,
    chosen_profile,
    summary,
)
from grpo_course.engine import processes
from grpo_course.storage.run_folder import as_begun
from grpo_course.support.errors import CourseError

MOST_SEEDS = 32


def register(add: Add) -> None:
    parser = add("run", run, "train, evaluate and plot; run it again to resume")
    add_environment(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the run's folder")
    seeding = parser.add_mutually_exclusive_group()
    seeding.add_argument("--seed", type=int, default=0, help="the training seed (default: 0)")
    about = "a number of seeds, or a list such as 3,4,5: a run for each, in DIR/seed-N, and their spread"
    seeding.add_argument("--seeds", type=_seeds, metavar="N", help=about)
    switches = {
        "--imitation": "add the control that spends GRPO's time imitating",
        "--rejection-sampling": "add the control that spends GRPO's time imitating each group's best reply",
        "--accept-changes": "keep the weights though the environment or reward was edited, and test again",
    }
    for flag, about in switches.items():
        parser.add_argument(flag, action="store_true", help=about)
    about = "go on even if the signal check finds nothing to learn from"
    parser.add_argument("--force", action="store_const", const="warn", dest="signal_check", help=about)
    add_settings(parser, *FLAGS)
    add_rewards(parser)


def _seeds(text: str) -> list[int]:
    numbers = [int(part) for part in text.split(",") if part.strip().isdecimal()]
    seeds = list(range(min(numbers[0], MOST_SEEDS + 1))) if len(numbers) == 1 else numbers
    if len(numbers) < len(text.split(",")) or not 2 <= len(set(seeds)) == len(seeds) <= MOST_SEEDS:
        raise ArgumentTypeError(f"give a number from 2 to {MOST_SEEDS}, or different seeds as in 3,4,5")
    return seeds


def run(args: Any, out: Print) -> int:
    if not args.seeds:
        return _run_one(args, out)
    folder = Path(args.out)
    if (folder / "run.json").exists():
        raise CourseError(f"{folder} holds a single run. Choose a new folder for --seeds.")
    if processes.count() > 1:
        raise CourseError("--seeds runs on one process. With several, start each --seed by itself.")
    rest = ArgumentParser(add_help=False, allow_abbrev=False)
    rest.add_argument("--seeds")
    rest.add_argument("--out")
    shared = rest.parse_known_args(args.argv)[1]
    for seed in args.seeds:
        own = str(folder / f"seed-{seed}")
        argv = [*shared, "--seed", str(seed), "--out", own]  # each records the command that repeats it alone
        _run_one(Namespace(**vars(args) | {"seed": seed, "out": own, "argv": argv, "json": False}), print)
    show_comparison([args.out], folder / "seeds.png", args.json, out)
    return 0


def _run_one(args: Any, out: Print) -> int:
    env = chosen_env(args)
    profile = as_begun(args.out, chosen_profile(args, env))
    if args.system is not None and profile.curriculum != "none":
        raise CourseError("Each task of a curriculum has its own system prompt, so --system can't be used.")
    course.choose_backend(profile)  # Unsloth must be imported first
    from grpo_course.runs.run import help_first_process

    if args.rejection_sampling and processes.count() > 1:
        raise CourseError("The rejection-sampling control runs on one process. Add it once this run is over.")
    processes.join(profile.device)
    if not processes.is_first():
        help_first_process(env)
        processes.leave()
        return 0
    run = course.Run(env, profile, args.out, args.seed, args.accept_changes)
    with run.folder.locked():
        run.folder.note(command=shlex.join(["grpo-course", *args.argv]))
        print(
            f"{env.name}, {env.task}: {profile.model} on {profile.device}, seed {args.seed}. {profile.note}"
        )
        if run.has_grpo:
            run.train()
        processes.share(None)
        processes.leave()
        report = run.evaluate(args.imitation, args.rejection_sampling)
    out(json.dumps(report) if args.json else f"{summary(report)}\nThe figure is {run.path / 'report.png'}")
    return 0
