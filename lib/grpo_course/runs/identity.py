"""What a run depends on beyond its settings, so that results from before and after an edit never mix."""

import json
import shutil
from pathlib import Path

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.policies import can_sample, scripted
from grpo_course.settings.profiles import Profile
from grpo_course.storage.run_folder import RunFolder
from grpo_course.support.credentials import redact_secrets
from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_text
from grpo_course.support.user_code import code_digest, digest
from grpo_course.training.objective import user_terms
from grpo_course.views.monitor import say

TEST_RESULTS = ("episodes", "samples", "report.json", "report.png")
PLAY = "how the environment plays"


def dependencies(env: Env, profile: Profile) -> dict[str, str]:
    """A digest of each thing, by a name that a message can use."""
    found = env.depends_on() | {f"the reward {t.name}": code_digest(t.function) for t in user_terms(profile)}
    for name, file in {"the transcripts": profile.transcripts, "the states file": profile.states}.items():
        found |= {name: digest(read_text(file))} if file else {}
    if env.made_from:  # an object's text may hold its address, so only its type counts
        arguments = redact_secrets(env.made_from.get("env_args", {}))
        text = json.dumps(arguments, sort_keys=True, default=lambda value: type(value).__name__)
        found["an --env-arg value"] = digest(text)
    # Arguments and servers leave no code to read, so play a little, unless no two plays are alike.
    if not env.live and can_sample(env) and (played := _opening(env)) == _opening(env):
        found[PLAY] = played
    return redact_secrets(found)


def _opening(env: Env) -> str:
    seen = []
    policy = scripted(env, "random")
    for seed in range(3):
        episode = Episode.start(env, seed)
        while not episode.done and len(episode.turns) < 5:
            episode.step(policy([episode])[0])
        seen.append([(turn.prompt, round(turn.reward, 4)) for turn in episode.turns])
    return digest(seen)


def reconcile(folder: RunFolder, now: dict[str, str], accept_changes: bool) -> None:
    """If anything has changed: redo what is cheap, and refuse to go on with a model that learned the old."""
    with folder.locked():
        before = folder.record.get("depends_on", now)
        changed = " and ".join(name for name in now if before.get(name, now[name]) != now[name])
        if changed and not folder.has_trained:
            say(f"Since this run began, {changed} changed. Nothing was trained yet, so it starts again.")
            _remove(folder.path, "trajectories.jsonl", *TEST_RESULTS)
            folder.start_again()
        elif changed and not accept_changes:
            raise CourseError(
                f"{folder.path} holds a run that was trained before {changed} changed. Choose a new folder, "
                "or undo the change. To keep its weights and test every policy again, add --accept-changes."
            )
        elif changed:
            say(f"Keeping the weights, though {changed} changed. Every policy will be tested again.")
            _remove(folder.path, *TEST_RESULTS)
            edits = [*folder.record.get("edits", []), f"After training had begun, {changed} changed."]
            folder.record["edits"] = edits
        if folder.record.get("depends_on") != now:
            folder.note(depends_on=now)


def _remove(folder: Path, *names: str) -> None:
    for path in (folder / name for name in names):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
