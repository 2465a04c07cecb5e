"""Set finished runs side by side: what differs in their settings, and whether it made a difference."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from grpo_course.core.curves import validation_curve
from grpo_course.core.evaluation import Report
from grpo_course.core.intervals import bootstrap
from grpo_course.core.repeats import distinct_episodes
from grpo_course.core.verdict import compare
from grpo_course.storage.logs import load_log
from grpo_course.storage.reports import load_report
from grpo_course.storage.run_folder import RunFolder
from grpo_course.storage.trajectories import load_trajectories
from grpo_course.support.errors import CourseError

# If any of these differs, one seed is no longer one episode with one score.
THE_TEST = (
    *("env", "task", "env_args", "the environment's code", "the environment's options"),
    *("how the environment plays", "the prompts", "the scorer"),
)
MOST_RUNS = 64


@dataclass(frozen=True)
class _Finished:
    folder: RunFolder
    report: Report

    @property
    def scores(self) -> dict[int, float]:
        subject = self.report["policies"][self.report["subject"]]
        return dict(zip(self.report["seeds"], subject["scores"], strict=True))

    @property
    def settings(self) -> dict[str, Any]:
        record = self.folder.record
        own = asdict(self.folder.profile)
        own |= {f"trl.{name}": value for name, value in own.pop("trl").items()}
        own["env_args"] = record.get("source", {}).get("env_args", {})
        own |= {name: value[:8] for name, value in record.get("depends_on", {}).items()}
        del own["note"]
        return {"env": record["env"], "task": record["task"]} | own


def compare_runs(folders: Sequence[str | Path]) -> dict[str, Any]:
    """Each folder is a finished run, or holds one for each of several seeds. The first is the baseline."""
    names = list(map(str, folders))
    if not 0 < len(names) <= MOST_RUNS or len(set(names)) < len(names):
        raise CourseError(f"Name from 1 to {MOST_RUNS} runs to compare, each once.")
    sets = {name: _open(Path(name)) for name in names}
    settings = {name: runs[0].settings | {"seed": _seeds(runs)} for name, runs in sets.items()}
    differing = {
        key: values
        for key in dict.fromkeys(key for own in settings.values() for key in own)
        if len(set(map(json.dumps, (values := {n: own.get(key) for n, own in settings.items()}).values())))
        > 1
    }
    first = sets[names[0]]
    return {
        "settings": differing,
        "runs": {
            name: _summary(runs) | ({} if runs is first else _lead(runs, first))
            for name, runs in sets.items()
        },
    }


def _open(path: Path) -> list[_Finished]:
    paths = [path] if (path / "run.json").exists() else sorted(path.glob("seed-*")) or [path]
    folders = sorted(map(RunFolder, paths), key=lambda folder: folder.record["seed"])
    if unfinished := [folder.path for folder in folders if not (folder.path / "report.json").exists()]:
        raise CourseError(f"{unfinished[0]} has no report yet. Finish that run first.")
    runs = [_Finished(folder, load_report(folder.path)) for folder in folders]
    for run in runs:
        if odd := [key for key, value in run.settings.items() if runs[0].settings.get(key) != value]:
            raise CourseError(f"The runs in {path} differ in {odd[0]}, so they are not seeds of one run.")
    return runs


def _seeds(runs: Sequence[_Finished]) -> str:
    return " ".join(str(run.folder.record["seed"]) for run in runs)


def _summary(runs: Sequence[_Finished]) -> dict[str, Any]:
    chosen = _shared(runs)
    score, low, high = bootstrap(_mean_scores(runs, chosen), _labels(runs, chosen))
    seeds = []
    for run in runs:
        log = load_log(run.folder.path) if (run.folder.path / "log.csv").exists() else []
        sampled = [(row["step"], row["score"]) for row in log if np.isfinite(row.get("score", np.nan))]
        own = {"seed": run.folder.record["seed"], "score": fmean(run.scores.values()), "steps": len(log)}
        own["passed"] = run.report.get("verdict", {}).get("passed", False)
        own["minutes"] = log[-1]["seconds"] / 60 if log else 0.0
        own["curves"] = {
            "reward": [(row["step"], row["reward"]) for row in log],
            "score": sampled,
            "validation": validation_curve(log),
        }
        seeds.append(own)
    spread = stdev(own["score"] for own in seeds) if len(seeds) > 1 else None
    return {
        "score": score,
        "low": low,
        "high": high,
        "episodes": len(chosen),
        "spread": spread,
        "seeds": seeds,
    }


def _lead(runs: Sequence[_Finished], baseline: Sequence[_Finished]) -> dict[str, Any]:
    ours = runs[0].settings
    theirs = baseline[0].settings
    if odd := [key for key in THE_TEST if key in ours and key in theirs and ours[key] != theirs[key]]:
        return {"unpaired": f"they differ in {odd[0]}"}
    if not (chosen := _shared([*runs, *baseline])):
        return {"unpaired": "they share no test episode"}
    labels = _labels([*runs, *baseline], chosen)
    lead = compare(_mean_scores(runs, chosen), _mean_scores(baseline, chosen), labels)
    return {"lead": lead | {"episodes": len(chosen)}}


def _shared(runs: Sequence[_Finished]) -> list[int]:
    return sorted(set.intersection(*(set(run.report["seeds"]) for run in runs)))


def _mean_scores(runs: Sequence[_Finished], chosen: Sequence[int]) -> list[float]:
    """For each test episode, over the training seeds."""
    tables = [run.scores for run in runs]
    return [fmean(table[seed] for table in tables) for seed in chosen]


def _labels(runs: Sequence[_Finished], chosen: Sequence[int]) -> list[int] | None:
    """Which episodes repeat another, if the runs still hold their episodes."""
    files = [run.folder.path / "episodes" / f"{run.report['subject']}.jsonl" for run in runs]
    by_seed = [{t.seed: t for t in load_trajectories(file)} for file in files if file.exists()]
    return distinct_episodes([own[seed] for seed in chosen] for own in by_seed) if by_seed else None
