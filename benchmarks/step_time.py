"""Time the course against its first release and against stock TRL. Each measurement has a process of its own.

    python benchmarks/step_time.py --json [--quick] [--case fixed ...] [--gguf MODEL.gguf]

Close other programs first. docs/speed.md describes the cases and holds the results.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from subprocess import PIPE
from typing import Any

import grpo_course as course
from grpo_course.settings.profiles import PROFILES
from grpo_course.support.machine import hardware

ROOT, RELEASE = Path(__file__).parents[1], "741ac67"
QUICK = ("defaults", "fixed", "reasoning")
CASES = (*QUICK, "evaluation", "constrained_evaluation", "building", "growth", "ten_times")
Figures = dict[str, Any]


def steps(case: str, path: str, args: argparse.Namespace, **variables: str) -> Iterator[Figures | None]:
    """Run one side, a step for each None. Its figures come last."""
    worker = [sys.executable, str(Path(__file__).with_name("workloads.py"))]
    usual = course.get_profile(args.profile).precision if case in ("defaults", "growth") else "auto"
    command = [*worker, case, path, args.profile, str(args.adapter), args.precision or usual]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | variables) as side:
        assert side.stdin and side.stdout
        for line in side.stdout:
            if line == "waiting\n":
                yield None
                print(file=side.stdin, flush=True)
    if side.returncode:
        sys.exit(f"Measuring {case}, {path} failed with status {side.returncode}. It may need 13 GB.")
    yield json.loads(line)


def in_turns(*sides: Iterator[Figures | None]) -> list[Figures]:
    """A machine's speed drifts within seconds, so sides that are compared take a step each in turn."""
    rounds = list(zip_longest(*sides))
    return [next(filter(None, own)) for own in zip(*rounds, strict=True)]


def against_release(args: argparse.Namespace) -> Figures:
    """Each side trains the building at its own defaults."""
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.call(["git", "archive", "-o", f"{folder}/lib.tar", RELEASE, "lib"], cwd=ROOT):
            sys.exit(f"The case `defaults` needs a clone of the course whose history has {RELEASE}.")
        with tarfile.open(f"{folder}/lib.tar") as archive:
            archive.extractall(folder, filter="data")
        ours, released = in_turns(
            steps("defaults", "ours", args), steps("defaults", "released", args, PYTHONPATH=f"{folder}/lib")
        )
    speedup = ours["prompts_per_second"] / released["prompts_per_second"]
    return {"speedup": speedup, "matmul_share": ours["matmul_share"], "ours": ours, "released": released}


def against_stock(case: str, args: argparse.Namespace) -> Figures:
    ours, stock = in_turns(steps(case, "ours", args), steps(case, "stock", args))
    ratios = {
        "speedup": stock["seconds"] / ours["seconds"],
        "memory_ratio": ours["peak_memory_gb"] / stock["peak_memory_gb"],
        "memory_above_model_ratio": ours["above_model_gb"] / stock["above_model_gb"],
    }
    if "replies" in ours:
        pairs = list(zip(ours.pop("replies"), stock.pop("replies"), strict=True))
        ratios["same_replies"] = sum(a == b for a, b in pairs) / len(pairs)
        if ratios["same_replies"] < 1 and ours["precision"] == stock["precision"] == "fp32":
            sys.exit("The two paths gave different greedy replies.")
    return ratios | {"ours": ours, "stock": stock}


def growth(args: argparse.Namespace) -> Figures:
    sizes = ("usual", "batch", "prompt")
    sides = dict(zip(sizes, in_turns(*(steps("growth", size, args) for size in sizes)), strict=True))
    usual = sides["usual"]
    return sides | {
        f"ten_times_the_{size}": {
            "time": sides[size]["seconds"] / usual["seconds"],
            "distinct_tokens": sides[size]["tokens_per_step"] / usual["tokens_per_step"],
        }
        for size in ("batch", "prompt")
    }


def llama_cpp(model: Path, shape: Figures) -> Figures:
    """Its own benchmark, on one turn of the evaluation's shape, less the system prompt, as if cached."""
    sizes = [round(shape[key]) for key in ("new_prompt_tokens", "reply_tokens", "episodes")]
    words = [word for pair in zip(("-npp", "-ntg", "-npl"), sizes, strict=True) for word in map(str, pair)]
    command = ["llama-batched-bench", "-m", str(model), "-t", str(os.cpu_count()), "--output-format", "jsonl"]
    done = subprocess.run([*command, *words], capture_output=True, text=True, check=True)
    (row,) = (json.loads(line) for line in (done.stdout + done.stderr).splitlines() if '"speed_tg"' in line)
    return {"seconds": row["t"] * shape["turns"], "model": model.name}


def benchmark(args: argparse.Namespace) -> Figures:
    """The `building` case's figures are at the top level, and each other case is under its name."""
    special = {"defaults": against_release, "growth": growth}
    cases = dict.fromkeys(args.case or (QUICK if args.quick else CASES))
    results = {}
    for case in cases:
        print(f"Measuring {case}", file=sys.stderr)
        results[case] = special[case](args) if case in special else against_stock(case, args)
    if args.gguf and "evaluation" in results:
        results["evaluation"]["llama_cpp"] = llama_cpp(args.gguf, results["evaluation"]["ours"])
    if building := results.pop("building", {}):
        building["matmul_share"] = building["ours"]["matmul_share"]
        if "ten_times" in results:
            results["ten_times"]["growth"] = (
                results["ten_times"]["ours"]["seconds"] / building["ours"]["seconds"]
            )
    return building | results | {"profile": args.profile, "hardware": hardware()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}")
    parser.add_argument("--adapter", type=Path, help="a run's warm_start folder (default: the recorded one)")
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument(
        "--gguf", type=Path, help="the same model, to time llama-batched-bench beside evaluation"
    )
    parser.add_argument("--profile", default="cpu", choices=PROFILES)
    parser.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16"),
        help="default: the profile's, but against stock TRL the faster one, for both sides",
    )
    args = parser.parse_args()
    if args.adapter and not (args.adapter / "adapter_config.json").is_file():
        parser.error(f"there is no adapter in {args.adapter}")
    with tempfile.TemporaryDirectory() as scratch:
        if not args.adapter and args.profile == "cpu":
            args.adapter = course.recorded_run("building") / "warm_start"
        elif not args.adapter:
            args.adapter = course.Run(
                course.make_env("building"), course.get_profile(args.profile), scratch
            ).warm_start()
        results = benchmark(args)
    if args.json:
        print(json.dumps(results, indent=1))
        return
    for case, row in ({"building": results} | results).items():
        if isinstance(row, dict) and "speedup" in row:
            rival = "released" if "released" in row else "stock"
            sides = [
                f"{p}: {row[p]['seconds']:.1f} s, {row[p]['peak_memory_gb']:.1f} GB" for p in ("ours", rival)
            ]
            print(f"{case}: {row['speedup']:.1f}x as fast ({'; '.join(sides)})")
        elif case == "growth":
            print(f"growth: {json.dumps({key: row[key] for key in row if key.startswith('ten')})}")


if __name__ == "__main__":
    main()
