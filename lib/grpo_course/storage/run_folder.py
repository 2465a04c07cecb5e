"""A run's folder: its settings, its logs, and the output of each finished stage."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, TypeAdapter

from grpo_course.core.env import Env
from grpo_course.engine.backends import FOUR_BIT_BACKENDS
from grpo_course.settings.profiles import Profile
from grpo_course.settings.recipes import VERSION_1
from grpo_course.support.credentials import redact_command, redact_secrets
from grpo_course.support.errors import CourseError
from grpo_course.support.files import STAGING_PREFIX, read_json, stamp, validate, write_json
from grpo_course.support.machine import hardware

PACKAGES = (
    *("grpo-course", "torch", "transformers", "trl", "peft", "accelerate", "llguidance"),
    *("bitsandbytes", "unsloth"),
)
COLLECTING = (
    *("teacher", "strong_teacher", "strong_share", "noise"),
    *("warm_episodes", "curriculum", "transcripts"),
)
# A run may change these, as they move only the rounding, if anything.
FREE = ("note", "prompts_per_pass", "checkpoint_every", "precision", "signal_check")


class _Record(BaseModel):
    env: str
    task: str
    seed: int
    profile: dict[str, Any]
    minutes: dict[str, float]


class RunFolder:
    """Opens an existing run. A stage's output appears under its final name only once it is whole."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not (self.path / "run.json").is_file():
            raise CourseError(f"{self.path} is not a run folder: it has no run.json.")
        self.record = self._read()
        self.profile = Profile().but(**(VERSION_1 | self.record["profile"]))
        self._lock = FileLock(self.path / ".lock", timeout=0)

    @classmethod
    def open(cls, path: str | Path, env: str, task: str, profile: Profile, seed: int) -> "RunFolder":
        """Start a run, or reopen one that has the same settings."""
        path = Path(path)
        wanted = {"env": env, "task": task, "seed": seed}
        if not (path / "run.json").exists():
            if path.is_file() or (path.exists() and any(p.suffix != ".partial" for p in path.iterdir())):
                raise CourseError(
                    f"{path} already holds something that is not a run. Choose a new or empty folder."
                )
            about = {"hardware": hardware(), "versions": _versions()}
            write_json(
                path / "run.json", stamp("run") | wanted | {"profile": asdict(profile), "minutes": {}} | about
            )
        folder = cls(path)
        profile = as_begun(path, profile)
        with folder.locked():
            for staging_directory in list(path.rglob(f"{STAGING_PREFIX}*.partial")):  # from a killed process
                shutil.rmtree(staging_directory, ignore_errors=True)
            had = folder.record | asdict(folder.profile)  # the profile's `minutes` hides the record's
            changed = {k: v for k, v in (wanted | asdict(profile)).items() if had[k] != v and k not in FREE}
            # Until something has been trained, a mistyped model or too large a batch can be put right.
            collected = COLLECTING if (path / "trajectories.jsonl").exists() else ()
            if changed and (folder.has_trained or not changed.keys().isdisjoint([*wanted, *collected])):
                listed = "; ".join(f"{k} was {had[k]}, not {v}" for k, v in list(changed.items())[:4])
                raise CourseError(f"{path} holds a run with other settings ({listed}). Choose a new folder.")
            if changed:
                folder.start_again()
            folder.use(profile)
        return folder

    @property
    def has_trained(self) -> bool:
        """Without a warm start, the adapter of that name is an untrained one, and costs nothing to make."""
        cheap = {
            "run.json",
            "trajectories.jsonl",
            ".lock",
            *([] if self.profile.warm_starts else ["warm_start"]),
        }
        cheap |= {"log.csv", "training.png", "replies", "trackers"}  # of steps that no checkpoint kept
        return any(path.name not in cheap and path.suffix != ".partial" for path in self.path.iterdir())

    def start_again(self) -> None:
        """Forget what was found out under other settings. Call it only while nothing has been trained."""
        shutil.rmtree(self.path / "warm_start", ignore_errors=True)
        for fact in ("signal", "fitted", "precision", "test_episodes"):
            self.record.pop(fact, None)

    def as_met(self, env: Env) -> Env:
        """The environment as this run knows it. A run from version 1 keeps its own split of the prompts."""
        return env.as_in_version_1() if int(self.record["version"]) == 1 else env

    def use(self, profile: Profile) -> None:
        if self.profile != profile:
            self.note(profile=asdict(profile))
        self.profile = profile

    @property
    def four_bit(self) -> bool:
        """Whether any stage has trained on 4-bit weights."""
        return any(used["name"] in FOUR_BIT_BACKENDS for used in self.record.get("backends", {}).values())

    @property
    def final_policy(self) -> str:
        return "trained" if self.profile.steps or self.profile.minutes else "warm_start"

    def _read(self) -> dict[str, Any]:
        record = read_json(self.path / "run.json", "run")
        validate(TypeAdapter(_Record), record, self.path / "run.json")
        return _redact_record(record)  # earlier releases stored secrets

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._lock.acquire()
        except Timeout:
            raise CourseError(
                f"Another process is working in {self.path}. Wait for it, or choose a new folder."
            ) from None
        try:
            self.record = self._read()
            yield
        finally:
            self._lock.release()

    def note(self, **facts: Any) -> None:
        self.record |= _redact_record(facts)
        write_json(self.path / "run.json", self.record)


def _redact_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `record` with no secret in the three fields that hold environment arguments."""
    record = dict(record)
    if record.get("command"):
        record["command"] = redact_command(record["command"])
    if "depends_on" in record:
        record["depends_on"] = redact_secrets(record["depends_on"])
    if "env_args" in record.get("source", {}):
        record["source"] = record["source"] | {"env_args": redact_secrets(record["source"]["env_args"])}
    return record


def as_begun(path: str | Path, profile: Profile) -> Profile:
    """A run keeps its recipe, precision and warm start's length, and the old ways of settings it predates."""
    if not (Path(path) / "run.json").is_file():
        return profile
    run = RunFolder(path)
    newer = {name: value for name, value in VERSION_1.items() if name not in run.record["profile"]}
    recipe = "warm_start" if run.profile.recipe == "warm_start" else profile.recipe
    kept: dict[str, Any] = {"warm_steps": run.profile.warm_steps} if recipe == "warm_start" else newer
    kept |= {"precision": run.profile.precision}
    if run.profile.device == "cuda":  # there, `fit_completion_limit` may have set it
        kept["max_reply_tokens"] = run.profile.max_reply_tokens
    return profile.following(recipe).following(recipe, **kept)


def _versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def lesson_folder(profile: Profile, env: str = "building") -> Path:
    """Where the lessons keep a learner's run: under GRPO_COURSE_RUNS, or `runs` in the working folder."""
    return Path(os.environ.get("GRPO_COURSE_RUNS", "runs")) / f"{env}-{profile.name}"


def recorded_run(name: str = "building") -> Path:
    """The folder of a run that ships with the course, under `assets/runs`."""
    for parent in (Path.cwd(), *Path.cwd().parents, *Path(__file__).resolve().parents):
        if (found := parent / "assets" / "runs" / name / "report.json").is_file():
            return found.parent
    raise CourseError(
        f"Can't find the recorded run {name!r}. It is in a clone of the course, under assets/runs."
    )
