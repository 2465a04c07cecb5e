"""The `eval` command: find each policy, play it on each task, and say how it did."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpo_course as course
from grpo_course.cli.options import (
    Add,
    Print,
    add_environment,
    add_settings,
    chosen_env,
    chosen_profile,
    settings,
    summary,
)
from grpo_course.core.env import Env
from grpo_course.core.episodes import Policy
from grpo_course.core.evaluation import Report
from grpo_course.core.policies import scripted_names
from grpo_course.core.splits import SPLITS
from grpo_course.settings.profiles import TINY, Profile
from grpo_course.storage.run_folder import RunFolder
from grpo_course.support.errors import CourseError
from grpo_course.support.files import check_picture

if TYPE_CHECKING:
    from grpo_course.core.agent import Agent


def register(add: Add) -> None:
    parser = add("eval", evaluate, "score policies on the same unseen episodes")
    add_environment(parser)
    add_settings(parser, "backend")
    parser.add_argument(
        "--policy",
        action="append",
        help="a script, a model or a run folder; repeat it to compare (default: every script)",
    )
    parser.add_argument("--episodes", type=int, default=30, help="default: 30")
    parser.add_argument("--split", choices=SPLITS, default="test", help="tune on validation; report on test")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw the results")
    parser.add_argument(
        "--draw", metavar="FILE.png", help="also draw each policy's first episode, as simulated"
    )
    parser.add_argument("--sandbox", action="store_true", help="play against live local services too")
    parser.add_argument(
        "--drill",
        type=int,
        nargs="?",
        default=False,
        metavar="N",
        help="add N hidden faults (default: 1 to 4)",
    )
    parser.add_argument(
        "--drill-seed", type=int, metavar="N", help="which drill (default: 0); implies --drill"
    )


def evaluate(args: Any, out: Print) -> int:
    check_picture("--plot", args.plot)
    check_picture("--draw", args.draw)
    envs = _environments(args)
    drill = _drill(args)
    first = envs[0].seeds(args.split, args.episodes)[:1]
    names = args.policy or [n for n in scripted_names(envs[0]) if all(n in scripted_names(e) for e in envs)]
    if not names:
        raise CourseError(f"{envs[0].name} has no scripted policy. Name a model or a run with --policy.")
    runs = {name: run for name in names if name not in scripted_names(envs[0]) and (run := _run_of(name))}
    for run in runs.values():
        envs = list(map(run.as_met, envs))
    models = {
        name: _model(name, envs[0], runs, args) for name in names if name not in scripted_names(envs[0])
    }
    reports: list[Report] = []
    for env in envs:
        policies = {name: models.get(name) or course.scripted(env, name) for name in names}
        if args.draw and not reports:
            played = [course.collect(env, policy, first, name)[0] for name, policy in policies.items()]
            env.draw(played).savefig(args.draw, dpi=110)
        reports.append(_report(env, policies, args) | ({"drill": drill} if drill else {}))
        if held := [
            name for name, model in models.items() if model.constraint(course.Episode.start(env, 0).env)
        ]:
            reports[-1]["constrained"] = held
        if not args.json:
            place = " in the sandbox" if args.sandbox else ""
            out(f"{env.name}, {env.task}: {len(reports[-1]['seeds'])} {args.split} episodes{place}")
            out(summary(reports[-1]))
    if args.json:
        out(
            json.dumps(
                reports[0] | ({"tasks": {r["task"]: r for r in reports}} if args.task == "all" else {})
            )
        )
    elif len(reports) > 1 and envs[0].themes:
        out(course.theme_table(reports, envs[0].themes).to_string())
    elif any(policy["metrics"] for policy in reports[0]["policies"].values()):
        out(course.metrics_table(reports).to_string())
    if args.plot:
        course.plot_report(reports).savefig(args.plot, dpi=110)
    return 0


def _environments(args: Any) -> list[Env]:
    first = chosen_env(args, any_task=True)
    drill = _drill(args)
    envs = list(map(first.for_task, first.tasks)) if args.task == "all" else [first]
    return [env.with_drill(**drill) for env in envs] if drill else envs


def _drill(args: Any) -> dict[str, Any]:
    if args.drill is False and args.drill_seed is None:
        return {}
    return {"faults": None if args.drill is False else args.drill, "seed": args.drill_seed or 0}


def _report(env: Env, policies: Mapping[str, Policy], args: Any) -> Report:
    """With a sandbox, the report is the sandbox's, and holds the simulator's for comparison."""
    with env.sandbox() if args.sandbox else nullcontext(env) as played:
        report = course.evaluate(played, policies, args.episodes, args.split)
    if args.sandbox:
        report["simulator"] = course.evaluate(env, policies, args.episodes, args.split)
    return report


def _run_of(name: str) -> RunFolder | None:
    folders = [folder for folder in (Path(name), Path(name).parent) if (folder / "run.json").exists()]
    return RunFolder(folders[0]) if folders else None


def _model(name: str, env: Env, runs: Mapping[str, RunFolder], args: Any) -> "Agent":
    """A run folder stands for its final adapter, and `DIR/warm_start` for that one.

    A model that is named beside a run decodes as that run does, so that neither gets more help.
    """
    path = Path(name)
    if run := runs.get(name):
        return agent_of_run(run, path if path != run.path else path / run.final_policy, args)
    if "/" not in name and name != TINY and not path.is_dir():
        raise CourseError(
            f"Unknown policy {name!r}. Use {', '.join(scripted_names(env))}, a run folder, "
            f"or a model such as {Profile().model}."
        )
    profile = chosen_profile(args).but(model=name)
    for run in runs.values():
        profile = profile.following(
            profile.recipe, decoding=run.profile.decoding, thinking=run.profile.thinking
        )
    return _agent(profile, None)


def agent_of_run(run: RunFolder, adapter: Path, args: Any) -> "Agent":
    """With the run's settings, on this machine's device."""
    return _agent(run.profile.but(**{"device": chosen_profile(args).device} | settings(args)), adapter)


def _agent(profile: Profile, adapter: Path | None) -> "Agent":
    course.choose_backend(profile)  # Unsloth must be imported first
    agent = course.load_agent(profile, adapter)
    print(f"Back end {agent.backend}.")
    return agent
