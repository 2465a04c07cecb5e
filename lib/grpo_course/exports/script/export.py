"""Write a run's script, and the folder that goes beside it."""

import re
import sys
from dataclasses import dataclass
from importlib.metadata import packages_distributions
from pathlib import Path
from statistics import fmean

from grpo_course.core.env import Env
from grpo_course.envs.sources import Source
from grpo_course.exports.finished import FinishedRun, stage_directory
from grpo_course.exports.script.model_facts import read_facts
from grpo_course.exports.script.plan import Trained, plan_script
from grpo_course.storage.logs import load_log
from grpo_course.support.errors import CourseError
from grpo_course.support.files import atomic_path
from grpo_course.support.user_code import code_digest
from grpo_course.training.objective import user_terms


@dataclass(frozen=True)
class Written:
    script: str
    files: str | None
    departures: list[str]

    def __str__(self) -> str:
        beside = f", and what it reads in {self.files}" if self.files else ""
        differences = "".join(f"\n- {said}" for said in self.departures)
        return f"Wrote {self.script}{beside}." + (differences and f" It departs from the run:{differences}")


def export_script(run_folder: str | Path, file: str | Path, unsloth: bool = False) -> Written:
    file = Path(file)
    _check_name(file)
    run = FinishedRun(run_folder)
    source = Source.of_run(run.record)
    env = run.make_env()
    try:
        facts = read_facts(run.profile, bool(source.tools))
        script = plan_script(trained_by(run, source, env), facts, file, unsloth)
    finally:
        env.close()
    _check_rewards(run)
    folder = file.with_name(script.files.name)
    if script.files and folder.exists():
        raise CourseError(f"{folder} already exists, and the script needs that name. Choose another.")
    with atomic_path(file) as staged_script:  # both are staged before either is renamed
        staged_script.write_bytes(script.text.encode())
        if script.files:
            with stage_directory(folder) as staged_directory:
                script.files.write(staged_directory)
    return Written(str(file), str(folder) if script.files else None, script.departures)


def trained_by(run: FinishedRun, source: Source, env: Env) -> Trained:
    if run.final_policy != "trained":
        raise CourseError(f"{run.path} stopped after its warm start, so it has no GRPO to write a script of.")
    log = load_log(run.path)
    steps = int(log[-1]["step"]) if run.profile.minutes else run.profile.steps
    prompts = run.profile.prompts_per_step
    # While replies are long, a run takes fewer prompts than it may. An even number suits two processes.
    if (taken := fmean(row.get("prompts", prompts) for row in log)) < prompts:
        prompts = min(prompts, max(2, 2 * round(taken / 2)))
    taught = "warm_start" in run.record["minutes"] or run.profile.warm_from
    weights = run.path / "warm_start"
    warm_start = weights if run.profile.warm_starts and taught and weights.is_dir() else None
    profile = run.profile.but(steps=steps, prompts_per_step=prompts)
    seed = run.record["seed"]
    return Trained(source, env, profile, seed, len(run.report["seeds"]), run.four_bit, warm_start)


def _check_rewards(run: FinishedRun) -> None:
    """A `--reward` file is recorded as it was typed, so from another folder it may be another file."""
    for term in user_terms(run.profile):
        now = code_digest(term.function)
        if run.record.get("depends_on", {}).get(f"the reward {term.name}", now) != now:
            raise CourseError(f"The reward {term.name} is not the code that {run.path} was trained with.")


def _check_name(file: Path) -> None:
    if not re.fullmatch(r"\w[\w.-]*\.py", file.name):
        raise CourseError(f"--script needs a plain name that ends in .py, such as train.py, not {file.name}.")
    if file.exists():
        raise CourseError(f"{file} already exists. Choose a new name.")
    if file.stem in {*sys.stdlib_module_names, *packages_distributions()}:
        raise CourseError(f"A script named {file.name} would hide the module {file.stem}. Choose another.")
