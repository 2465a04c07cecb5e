"""More steps for a finished run. Its results move to `earlier/STEPS`, and training goes on from there."""

from pathlib import Path

from grpo_course.core.verdict import CONTROLS
from grpo_course.settings.profiles import Profile
from grpo_course.storage.logs import load_log
from grpo_course.storage.run_folder import RunFolder
from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_text, write_text
from grpo_course.views.monitor import say

# The controls were given the shorter run's time, so they are as outdated as its test.
OUTDATED = (
    *("report.json", "report.png", "samples/trained.jsonl"),
    *(f"episodes/{name}.jsonl" for name in ("trained", *CONTROLS)),
    *(f"{name}_log.csv" for name in CONTROLS),
    *(f"checkpoints/{name}" for name in CONTROLS),
    *CONTROLS,
    "trained",
)


def at_its_old_length(path: str | Path, profile: Profile) -> Profile:
    """If the profile asks a finished run for more, the same with the length that the run has."""
    if not (Path(path) / "run.json").is_file():
        return profile
    run = RunFolder(path)
    old = run.profile
    is_finished = (run.path / ("trained" if run.final_policy == "trained" else "report.json")).exists()
    if (profile.steps, profile.minutes) == (old.steps, old.minutes) or not is_finished:
        return profile
    log = _log(run)
    minutes = max(old.minutes, log[-1]["seconds"] / 60 if log else 0)
    more_minutes = profile.minutes > minutes and profile.trains_directly
    if more_minutes or (profile.steps > len(log) and not profile.minutes):
        return profile.but(steps=old.steps, minutes=old.minutes)
    name = "steps" if profile.minutes == old.minutes else "minutes"
    changed = f"{name} was {getattr(old, name)}, not {getattr(profile, name)}"
    by_the_clock = f", or --minutes above {minutes:.3g}" if profile.trains_directly else ""
    raise CourseError(
        f"{run.path} holds a run with other settings ({changed}). To train it for longer, "
        f"ask for --steps above {len(log)}{by_the_clock}. Otherwise choose a new folder."
    )


def lengthen(run: RunFolder, profile: Profile) -> None:
    """One write records the new length and the move, so a move that is cut short is finished later."""
    with run.locked():
        if (profile.steps, profile.minutes) != (run.profile.steps, run.profile.minutes):
            run.record["moving_to"] = f"earlier/{len(_log(run))}"
            run.record.pop("fitted", None)
            run.use(profile)
        if "moving_to" not in run.record:
            return
        earlier = run.path / run.record.pop("moving_to")
        if (run.path / "log.csv").exists():
            write_text(earlier / "log.csv", read_text(run.path / "log.csv"))
        for name in OUTDATED:
            if (run.path / name).exists():
                (earlier / name).parent.mkdir(parents=True, exist_ok=True)
                (run.path / name).replace(earlier / name)
        run.note()
        say(f"Training this run for longer. Its adapter and report so far are in {earlier}.")


def last_ending(run: Path) -> Path | None:
    """The folder that holds the adapter and the log of a run that is being lengthened."""
    endings = [adapter.parent for adapter in run.glob("earlier/*/trained") if adapter.parent.name.isdigit()]
    return max(endings, key=lambda folder: int(folder.name), default=None)


def _log(run: RunFolder) -> list[dict[str, float]]:
    return load_log(run.path) if run.final_policy == "trained" else []
