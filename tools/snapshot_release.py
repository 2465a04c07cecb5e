"""Record what a release promises to keep: its public surface, some run folders and its lessons' code.

Usage: python tools/snapshot_release.py CHECKOUT [surface] [lessons] [runs]

CHECKOUT is a checkout of the release, whose library does the work. The results go to tests/released.
"""

import argparse
import hashlib
import importlib
import inspect
import json
import os
import runpy
import shutil
import sys
import tempfile
import zipfile
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

OUT = Path(__file__).resolve().parents[1] / "tests" / "released"
# What docs/reference.md makes public beyond `grpo_course.__all__`, and the command's entry point.
EXTRA = {
    "grpo_course.cli": ["main"],
    "grpo_course.envs.incident": ["IncidentEnv"],
    "grpo_course.envs.supply": ["SupplyEnv"],
    "grpo_course.envs.diplomacy": ["DiplomacyEnv"],
    "grpo_course.envs.origami": ["OrigamiEnv", "read_fold", "write_fold", "to_pattern", "check", "fold"],
    "grpo_course.envs.origami.drawing": ["draw_pattern", "slider"],
}
ENVS = ("building", "incident", "supply", "origami", "diplomacy")
# Each run's environment, and the last file that it writes before it is interrupted.
RUNS = {
    "finished": (["building"], None),
    "collected": (["building"], "trajectories.jsonl"),
    "in_warm_start": (["building"], "warm_start/step-000030.pt"),
    "in_grpo": (["building"], "grpo/step-000002.pt"),
    "lamp": (["lamp.py:Lamp"], "warm_start/step-000030.pt"),
    "prompts": (["prompts.jsonl", "--score", "score.py:share"], "grpo/step-000002.pt"),
}


def write(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8", newline="\n")


def surface(checkout: Path) -> None:
    course, look = importlib.import_module("grpo_course"), runpy.run_path(str(OUT / "surface.py"))

    def members(thing: Any) -> dict[str, Any]:
        """What the course itself defines, each with its parameters if it is a method."""
        kind = thing if inspect.isclass(thing) else type(thing)
        own = [base for base in kind.__mro__ if base.__module__.startswith("grpo_course")]
        names = {name for base in own for name in [*vars(base), *getattr(base, "__dataclass_fields__", ())]}
        names |= set() if thing is kind else set(vars(thing))
        found = {name: getattr(thing, name, None) for name in sorted(names) if not name.startswith("_")}
        found |= {"__call__": thing.__call__} if "__call__" in names else {}
        return {name: look["parameters"](v) if inspect.isroutine(v) else None for name, v in found.items()}

    names = {}
    for module, public in {"grpo_course": course.__all__, **EXTRA}.items():
        for name in public:
            thing = getattr(importlib.import_module(module), name)
            entry = {"home": thing.__module__, "parameters": look["parameters"](thing)}
            if inspect.isclass(thing):
                abstract = sorted(getattr(thing, "__abstractmethods__", ()))
                entry |= {"abstract": abstract, "members": members(thing)}
            names[f"{module}:{name}"] = entry
    with tempfile.TemporaryDirectory() as folder:
        objects = {name: members(thing) for name, thing in look["instances"](folder).items()}
    adapter = checkout / "assets/runs/building/trained/adapter_model.safetensors"
    programs = ("grpo-course", "grpo_course.envs.origami")
    snapshot = {
        "names": names,
        "instances": objects,
        "settings": asdict(course.get_profile("cpu")),
        "tasks": {name: course.make_env(name).tasks for name in ENVS},
        "command_lines": {program: command_lines(look["parser"](program)) for program in programs},
        "server": look["server_facts"](),
        "recorded_runs": sorted(path.name for path in (checkout / "assets/runs").iterdir()),
        "adapter_sha256": hashlib.sha256(adapter.read_bytes()).hexdigest(),
    }
    write(OUT / "surface.json", snapshot)


def command_lines(parser: argparse.ArgumentParser) -> list[str]:
    """The shortest line for each command, and that line with each flag and each of the flag's choices."""
    needed, options = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            return [
                f"{name} {line}".strip() for name, p in action.choices.items() for line in command_lines(p)
            ]
        if isinstance(action, argparse._HelpAction):
            continue
        example = "1" if action.type is int else "0.5" if action.type is float else "x"
        counts = [0, 1] if action.nargs == "?" else [1 if action.nargs is None else int(action.nargs)]
        forms = [
            " ".join([flag, *[value] * count]).strip()
            for flag in action.option_strings or [""]
            for value in action.choices or [example]
            for count in counts
        ]
        if action.required:
            needed.append(forms[0])
        else:
            options += forms
    return [" ".join([*needed, option]).strip() for option in ["", *options]]


def lessons(checkout: Path) -> None:
    """As .json, because nbmake would run every .ipynb under tests."""
    for path in sorted((checkout / "notebooks").glob("*.ipynb")):
        cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
        code = ["".join(cell["source"]).splitlines(True) for cell in cells if cell["cell_type"] == "code"]
        write(OUT / "lessons" / f"{path.stem}.json", code)


def run_until(command: list[str], last: str | None) -> None:
    """Run a command, and press Ctrl-C as soon as it has written the file `last`."""
    replace = os.replace

    def interrupting(source: Any, target: Any) -> None:
        replace(source, target)
        if last and Path(target).match(last):
            raise KeyboardInterrupt

    with mock.patch("os.replace", interrupting):
        status = importlib.import_module("grpo_course.cli").main(command)
    if status != (130 if last else 0):
        sys.exit(f"{command} ended with status {status}.")


def runs(checkout: Path) -> None:
    """runs/NAME is as the command left it, and ends/ENV has the adapters of a run that was never stopped."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(OUT / "user", ".", dirs_exist_ok=True)
        for name, (env, last) in RUNS.items():
            run_until(["run", *env, "--profile", "dry", "--out", f"runs/{name}"], last)
            for older in sorted(Path("runs", name).glob("checkpoints/*/*.pt"))[:-1]:
                older.unlink()  # a spare, and the largest file
            if env != ["building"]:
                run_until(["run", *env, "--profile", "dry", "--out", f"ends/{name}"], None)
        files = [path for path in Path("runs").rglob("*") if path.is_file()]
        files += Path("ends").glob("*/*/adapter_model.safetensors")
        with zipfile.ZipFile(OUT / "runs.zip", "w") as archive:
            for path in sorted(files):
                archive.writestr(zipfile.ZipInfo(path.as_posix()), path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


def main() -> None:
    parts = {"surface": surface, "lessons": lessons, "runs": runs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    args = parser.parse_args()
    if not (args.checkout / "lib/grpo_course").is_dir():
        parser.error(f"{args.checkout} is not a checkout of the course.")
    if unknown := set(args.parts) - set(parts):
        parser.error(f"There is no part named {min(unknown)}.")
    for variable in [name for name in os.environ if name.startswith("GRPO_COURSE_")]:
        del os.environ[variable]
    os.environ["PYTHONPATH"] = str(args.checkout / "lib")  # for the server's process
    sys.path.insert(0, os.environ["PYTHONPATH"])
    for name in args.parts or parts:
        parts[name](args.checkout)


if __name__ == "__main__":
    main()
