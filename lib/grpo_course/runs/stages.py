"""What every stage of a run does alike: lock the folder, skip what is done, resume, and keep the time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from grpo_course.checks.preflight import memory_advice
from grpo_course.core.agent import Agent
from grpo_course.core.episodes import Trajectory
from grpo_course.engine.weights import State, copy_weights
from grpo_course.models.agents import load_agent
from grpo_course.runs.lengthening import last_ending
from grpo_course.settings.profiles import Profile
from grpo_course.storage.checkpoints import Checkpoints
from grpo_course.storage.logs import load_log
from grpo_course.storage.run_folder import RunFolder
from grpo_course.storage.trajectories import load_trajectories, save_trajectories
from grpo_course.support.errors import CourseError
from grpo_course.support.machine import peak_memory_gb
from grpo_course.views.monitor import say


class Stages:
    def __init__(self, folder: RunFolder, seed: int) -> None:
        self.folder = folder
        self.path = folder.path
        self.seed = seed
        self._resumed_seconds = 0.0

    @contextmanager
    def stage(self, name: str, output: Path) -> Iterator[bool]:
        """Hold the folder's lock, say whether the stage still has to be done, and time it if so."""
        with self.folder.locked(), memory_advice():
            needed = not output.exists()
            started = time.perf_counter()
            self._resumed_seconds = 0.0
            yield needed
            if needed:
                spent = round((time.perf_counter() - started + self._resumed_seconds) / 60, 3)
                peak = max(round(peak_memory_gb(), 2), self.folder.record.get("peak_memory_gb", 0))
                self.folder.note(minutes=self.folder.record["minutes"] | {name: spent}, peak_memory_gb=peak)
            Checkpoints(self.path / "checkpoints" / name).clear()

    def episodes(
        self,
        stage: str,
        file: Path,
        play: Callable[[], list[Trajectory]],
        refresh: Callable[[list[Trajectory]], list[Trajectory]] = list,
    ) -> list[Trajectory]:
        """A stage that plays episodes. Its file can be made again, so an unreadable one is set aside.

        If `file` exists, `refresh` is given its episodes, and returns the ones to keep.
        """
        if file.exists():
            try:
                stored = load_trajectories(file)
            except CourseError as failure:
                say(f"Warning. {failure} Setting that file aside, and playing its episodes again.")
                file.replace(file.with_suffix(".damaged"))
            else:
                with self.folder.locked(), memory_advice():
                    if (current := refresh(stored)) == stored:
                        return stored
                    save_trajectories(current, file)
        with self.stage(stage, file) as needed:
            if needed:
                save_trajectories(play(), file)
        return load_trajectories(file)

    def checkpoints(self, stage: str) -> tuple[Checkpoints, State | None]:
        checkpoints = Checkpoints(self.path / "checkpoints" / stage)
        resume = checkpoints.newest()
        if not resume and stage == "grpo" and (ended := last_ending(self.path)):
            weights = copy_weights(self.agent(ended / "trained").model)
            resume = {"weights": weights, "log": load_log(ended), "processes": []}
        if resume:
            say(f"Resuming {stage} after step {len(resume['log'])}.")
            self._resumed_seconds = resume["log"][-1]["seconds"]
        return checkpoints, resume

    def agent(self, adapter: Path | None, profile: Profile | None = None) -> Agent:
        """With the run's own recipe and decoding, and the precision that it first found fastest."""
        profile = profile or self.folder.profile
        precision = (
            self.folder.record.get("precision", "auto") if profile.precision == "auto" else profile.precision
        )
        fixed = profile.but(
            recipe=profile.recipe, decoding=profile.decoding, thinking=profile.thinking, precision=precision
        )
        agent = load_agent(fixed, adapter, self.seed, prefer_four_bit=self.folder.four_bit)
        agent.engine.spend_memory()  # the test needs less than training, even so
        return agent
