"""Train eight tasks with one set of defaults, and record how each run did. Run it again to resume.

    python benchmarks/learning.py [--minutes M] [--seeds 0 1 2] [--task shop ...] [--jobs 2]
    python benchmarks/learning.py --steps-of assets/runs/suite.json --runs runs/again --out again.json

Run it from the course's folder. Each run is one `grpo-course run` command. docs/results.md has the results.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import grpo_course as course
from grpo_course.support.figures import BLUE, GREY, ORANGE, PINK, SKY, Picture, label
from grpo_course.support.files import write_json
from suite_tasks import TASKS

Entry = dict[str, Any]
CONTROL_SEED = 0
MANY_TOKENS = 256  # for `base` on free text, so that being brief can't be all that training wins by


def command(*words: object, threads: int) -> subprocess.CompletedProcess[str]:
    variables = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    line = [sys.executable, "-m", "grpo_course", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, env=variables)


def read(file: Path) -> dict[tuple[str, int], Entry]:
    return {(entry["task"], entry["seed"]): entry for entry in json.loads(file.read_text())}


def budget(name: str, seed: int, args: argparse.Namespace) -> tuple[str, float]:
    """A run's length. Only steps compare between machines, as a slower one takes fewer in its minutes."""
    if not args.steps_of:
        return "minutes", args.minutes or TASKS[name].minutes
    if not (steps := read(args.steps_of).get((name, seed), {}).get("steps")):
        sys.exit(f"{args.steps_of} has no finished run of {name} with seed {seed}.")
    return "steps", steps


def run(name: str, seed: int, args: argparse.Namespace) -> Entry:
    task, folder = TASKS[name], args.runs / f"{name}-{seed}"
    env = [task.env, *(word for option in task.options for word in ("--env-arg", option))]
    unit, length = budget(name, seed, args)
    words = ["run", *env, "--profile", args.profile, f"--{unit}", length, "--seed", seed, "--out", folder]
    words += [f"--set=test_episodes={task.test_episodes}"] if task.test_episodes else []
    words += [f"--set={setting}" for setting in args.set]
    controls = ["--rejection-sampling"] if seed == CONTROL_SEED and args.controls else []
    done = command(*words, *controls, threads=args.threads)
    entry: Entry = {"task": name, "seed": seed, unit: length}
    if done.returncode:
        blank = dict.fromkeys(("constant", "base", "trained", "reference"))
        return entry | blank | {"passed": False, "error": done.stderr.strip().splitlines()[-1]}

    report, log = course.load_report(folder), course.load_log(folder)
    scores = {policy: figures["score"] for policy, figures in report["policies"].items()}
    entry |= {policy: scores[policy] for policy in ("constant", "base", "trained")}
    entry |= {"reference": None, "passed": report["verdict"]["passed"]}
    if task.reference:
        options = {key: json.loads(value) for key, value in (option.split("=") for option in task.options)}
        played = course.collect(course.make_env(task.env, **options), task.reference(), report["seeds"])
        entry["reference"] = fmean(episode.score for episode in played)
        entry["gap_closed"] = (entry["trained"] - entry["constant"]) / (
            entry["reference"] - entry["constant"]
        )
    leads = {p: [report["comparisons"][p][end] for end in ("low", "high")] for p in ("constant", "base")}
    entry |= {"lead_intervals": leads, "episodes": len(report["seeds"]), "steps": len(log)}
    entry |= {key: scores[key] for key in ("rejection_sampling",) if key in scores}
    entry |= {key: report[key] for key in ("pass_at",) if key in report}
    if "pass_at" in report and controls:
        policy = [
            "--policy",
            report["run"]["profile"]["model"],
            "--episodes",
            len(report["seeds"]),
            "--json",
        ]
        long = command("eval", *env, *policy, f"--set=max_reply_tokens={MANY_TOKENS}", threads=args.threads)
        long.check_returncode()
        (entry["base_with_many_tokens"],) = (p["score"] for p in json.loads(long.stdout)["policies"].values())
    return entry | {key: report["run"][key] for key in ("command", "hardware", "precision")}


def plot(entries: list[Entry]) -> Picture:
    names = [name for name in TASKS if any(entry["task"] == name for entry in entries)]
    figure = Picture(9, 1.4 + 0.42 * len(names))
    ax = figure.subplots()
    styles = {
        "constant": (GREY, "s", "best constant"),
        "base": (SKY, "o", "untrained"),
        "reference": (ORANGE, "|", "hand-written or optimal rule"),
        "trained": (BLUE, "D", "GRPO, a mark per seed"),
        "rejection_sampling": (PINK, "x", "rejection sampling"),
    }
    for key, (colour, marker, words) in styles.items():
        if points := [(e[key], names.index(e["task"])) for e in entries if e.get(key) is not None]:
            scores, rows = zip(*points, strict=True)
            size = 300 if marker == "|" else 45
            ax.scatter(scores, rows, size, colour, marker=marker, label=words, linewidths=2, alpha=0.85)
    tallies = [[entry["passed"] for entry in entries if entry["task"] == name] for name in names]
    ticks = [f"{name} ({sum(own)} of {len(own)} passed)" for name, own in zip(names, tallies, strict=True)]
    ax.set_yticks(range(len(names)), ticks)
    ax.grid(axis="y", color="#eeeeee")
    ax.set_axisbelow(True)
    figure.legend(frameon=False, loc="outside lower center", ncols=5, fontsize=9)
    limits = {"xlim": (-0.02, 1.02), "ylim": (len(names) - 0.5, -0.5)}
    label(ax, "One set of defaults, with no teacher", "score on test episodes", "", **limits)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, help="of training, for each run (default: the task's own)")
    length.add_argument("--steps-of", type=Path, help="earlier results, whose numbers of steps to repeat")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--task", action="append", choices=TASKS, help="default: all")
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at once, which share the cores (default: 1)"
    )
    parser.add_argument("--no-controls", action="store_false", dest="controls", help="leave them for later")
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="for every run")
    parser.add_argument("--runs", type=Path, default=Path("runs/suite"), help="where the run folders go")
    parser.add_argument("--out", type=Path, default=Path("assets/runs/suite.json"))
    args = parser.parse_args()
    args.threads = max(1, (os.cpu_count() or 1) // args.jobs) if args.jobs > 1 else 0
    if args.steps_of and args.steps_of.resolve() == args.out.resolve():
        parser.error("--steps-of needs an --out of its own")
    entries, lock = read(args.out) if args.out.exists() else {}, threading.Lock()

    def is_done(name: str, seed: int) -> bool:
        entry = entries.get((name, seed), {"error": "not run"})
        controlled = "rejection_sampling" in entry or seed != CONTROL_SEED or not args.controls
        unit, length = budget(name, seed, args)
        return "error" not in entry and entry.get(unit) == length and controlled

    def record(job: tuple[str, int]) -> None:
        entry = run(*job, args)
        with lock:
            entries[job] = entry
            ordered = [entries[key] for key in sorted(entries, key=lambda k: ([*TASKS].index(k[0]), k[1]))]
            write_json(args.out, ordered)
            plot(ordered).savefig(args.out.with_suffix(".png"), dpi=110)
            print(json.dumps(entry), flush=True)

    jobs = [(name, seed) for seed in args.seeds for name in args.task or TASKS if not is_done(name, seed)]
    with ThreadPoolExecutor(args.jobs) as workers:
        list(workers.map(record, jobs))


if __name__ == "__main__":
    main()
