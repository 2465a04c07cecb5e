"""The run that a lesson works with: the learner's own, or the recorded one for those who can't wait."""

import os
from pathlib import Path

from grpo_course.core.env import Env
from grpo_course.core.evaluation import Report
from grpo_course.runs.run import Run
from grpo_course.settings.profiles import Profile
from grpo_course.settings.recipes import VERSION_1
from grpo_course.storage.reports import load_report
from grpo_course.storage.run_folder import RunFolder, lesson_folder, recorded_run

WARM_STEPS = 90  # the recipe's own 45 teach the format, but often too little of the rule to beat a constant


class RecordedRun:
    """Answers as a finished `Run` does, and writes nothing. Its `profile` names the adapters' own model."""

    def __init__(self, name: str) -> None:
        self.path = recorded_run(name)
        self.profile = RunFolder(self.path).profile

    def warm_start(self) -> Path:
        return self.path / "warm_start"

    def train(self) -> Path:
        return self.path / "trained"

    def evaluate(self) -> Report:
        return load_report(self.path)


def skips_training() -> bool:
    """Whether GRPO_COURSE_SKIP_TRAINING asks lessons not to train."""
    return os.environ.get("GRPO_COURSE_SKIP_TRAINING", "0") not in ("", "0")


def lesson_run(env: Env, profile: Profile, skip_training: bool = False) -> Run | RecordedRun:
    """It says which it is. The lessons teach with the warm_start recipe.

    Only the building ships its adapters, so only its training can be skipped.
    """
    asked = skip_training or skips_training()
    if asked and (recorded_run(env.name) / "trained").exists():
        print("Loading the recorded run, made with the cpu profile. Nothing is trained here.")
        return RecordedRun(env.name)
    profile = profile.following("warm_start")
    if profile.warm_steps == VERSION_1["warm_steps"]:
        profile = profile.following("warm_start", warm_steps=WARM_STEPS)
    run = Run(env, profile, lesson_folder(profile, env.name))
    done = [
        name.replace("_", " ")
        for name in ("reward_model", "warm_start", "trained")
        if (run.path / name).exists()
    ]
    print(f"Your own {profile.name} run. Reusing: {', '.join(done) or 'nothing yet'}. {profile.note}")
    return run
