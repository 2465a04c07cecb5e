"""The one thing to do after a verdict, as a command that fits the run."""

import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from grpo_course.core.curves import COLLAPSED, FELL, UNEARNED
from grpo_course.core.verdict import (
    FEWEST_EPISODES,
    FEWEST_TO_TRAIL,
    depends_on_seen_prompts,
    distinct_count,
    has_enough,
    is_held_out,
    scores_are_shares,
    shown,
    standing_of,
    warnings_of,
)
from grpo_course.settings.trl_options import OUR_NAMES
from grpo_course.support.credentials import redact_command
from grpo_course.views.diagnosis import what_was_learned

SOLVED = 0.98  # a rival with this score leaves no room to be beaten
WORTH_A_RETEST = 0.02  # a smaller lead would take thousands of episodes to prove
EXHAUSTED = 3  # plays of each distinct episode, after which more seeds will bring few new ones


class Advice(NamedTuple):
    why: str
    command: str


def next_step(report: Mapping[str, Any]) -> Advice:
    """Mend what is plainly broken, then a test that can't decide, and only then train for longer."""
    verdict = report["verdict"]
    episodes = len(report["seeds"])
    policies = shown(report)
    if verdict["passed"]:
        return _export(report)
    if not is_held_out(report):
        return Advice("Score it on the test split.", f'evaluate(env, policies, {episodes}, split="test")')
    if repair := _repair(report):
        return repair
    # More episodes won't help a model that trails a rival, or only copies one.
    hopeless = any(standing_of(report, name) in ("behind", "level") for name in verdict["not_beaten"])
    if not has_enough(report) and not (hopeless and distinct_count(report) >= FEWEST_TO_TRAIL):
        return _more_episodes(report, 1.5 * FEWEST_EPISODES * episodes / distinct_count(report))
    if depends_on_seen_prompts(report) and not verdict["not_beaten"]:
        why = "Test it on prompts that it was not trained on. Add cases and remove duplicates, then run it."
        return Advice(why, _again(report))
    if not (left := verdict["not_beaten"]):
        return _play_missing(report)

    best = max(left, key=lambda name: policies[name]["score"])
    leads = [report["comparisons"][name]["difference"] for name in left]
    if policies[best]["score"] >= SOLVED and scores_are_shares(report):
        return Advice(f"There is no room above {best}. Make the task harder, then run it.", _again(report))
    if min(leads) >= WORTH_A_RETEST:
        return _more_episodes(report, 4 * episodes)  # which halves the interval
    if _reward_is_suspect(report):
        return _audit(report)
    if _warns(report, COLLAPSED, FELL):
        rate = _setting(report, "learning_rate", 5e-4) / 2
        return Advice("Begin again, with smaller steps.", _again(report, learning_rate=rate))
    if what_was_learned(report).kind == "constant" or standing_of(report, best) == "level":
        size = 2 * _setting(report, "group_size", 8)
        return Advice("Larger groups try more replies to each prompt.", _again(report, group_size=size))
    if minutes := _setting(report, "minutes", 0):
        goes_on = report["run"]["profile"].get("recipe") == "direct"  # the other can't go by the clock
        return Advice("Train for longer.", _again(report, goes_on, minutes=2 * minutes))
    return Advice("Train for longer.", _again(report, True, steps=2 * _setting(report, "steps", 120)))


def _repair(report: Mapping[str, Any]) -> Advice | None:
    """For a fault that a larger test would only confirm."""
    trained = report["policies"]["trained"]
    if trained["problems"].get("truncated", 0) > 0.2 * trained["episodes"] * trained.get("steps", 1):
        # A setting of 0 leaves it to the environment, whose own limit is seldom near this.
        room = 2 * _setting(report, "max_reply_tokens", 0) or 256
        return Advice("Its replies run out of tokens.", _again(report, max_reply_tokens=room))
    if what_was_learned(report).kind == "worse":
        if _reward_is_suspect(report):
            return _audit(report)
        policies = shown(report)
        both = {"base", "warm_start"} <= policies.keys()
        fell_early = both and policies["warm_start"]["score"] < policies["base"]["score"]
        if fell_early and standing_of(report, "warm_start") != "behind":
            why = "The warm start, not GRPO, is where the score was lost."
            return Advice(why, _again(report, warm_steps=0))
        rate = _setting(report, "learning_rate", 5e-4) / 4
        return Advice("Take smaller steps.", _again(report, learning_rate=rate))
    if (
        trained["valid_rate"] < 0.5
        and "warm_start" in shown(report)
        and (warm := _setting(report, "warm_steps", 0))
    ):
        return Advice(
            "Most replies are invalid: lengthen the warm start.", _again(report, warm_steps=2 * warm)
        )
    return None


def _warns(report: Mapping[str, Any], *beginnings: str) -> bool:
    return any(warning.startswith(beginnings) for warning in warnings_of(report))


def _reward_is_suspect(report: Mapping[str, Any]) -> bool:
    """Under a reward model, a score that falls is the usual sign of over-optimisation."""
    return _warns(report, UNEARNED) or (_warns(report, FELL) and _setting(report, "learned_weight", 0) > 0)


def _more_episodes(report: Mapping[str, Any], wanted: float) -> Advice:
    episodes = len(report["seeds"])
    count = 10 * math.ceil(wanted / 10)
    command = _again(report, test_episodes=count) if "run" in report else f"evaluate(env, policies, {count})"
    if episodes < report.get("run", {}).get("test_episodes", _setting(report, "test_episodes", 0)):
        return Advice("The test split has no more episodes. Add prompts or cases, then run it.", command)
    if episodes >= EXHAUSTED * distinct_count(report):
        return Advice("The seeds keep giving the same episodes. Make reset vary more, then test it.", command)
    return Advice("A larger test can decide it.", command)


def _play_missing(report: Mapping[str, Any]) -> Advice:
    missing = report["verdict"]["not_run"]
    if missing == ["imitation"] and (words := _words(report)):
        return Advice("Add the control.", shlex.join([*words, "--imitation"]))
    added = "".join(f'"{name}": ..., ' for name in missing or ["base"])
    return Advice(
        "Play the missing rivals too.", f"evaluate(env, {{{added}**policies}}, {len(report['seeds'])})"
    )


def _export(report: Mapping[str, Any]) -> Advice:
    if "run" not in report:
        return Advice("Read what it did.", 'collect(env, policies["trained"], env.seeds("test", 1))')
    folder = _folder(_words(report))
    return Advice("Export it.", shlex.join(["grpo-course", "export", folder, "--out", f"{folder}-model"]))


def _audit(report: Mapping[str, Any]) -> Advice:
    why = "Look for a way to be paid without doing the task."
    words = _words(report)
    if not words or words[2].startswith("-"):  # made from Python, or the environment was not named first
        return Advice(why, "audit(env)")
    # `audit` takes only the options that say what the environment and the reward are.
    taken = (
        *("--task", "--env-arg", "--system", "--score", "--prompt-column", "--answer-column", "--tool"),
        *("--reward", "--reward-model", "--schema", "--reward-range", "--max-turns", "--timeout"),
    )
    kept = [
        word for group in _options(words[3:]) if group[0] in (*taken, "--set", "--profile") for word in group
    ]
    if _setting(report, "learned_weight", 0) and not _setting(report, "reward_model", 0):
        kept += ["--reward-model", f"{_folder(words)}/reward_model"]  # the one that the run trained
    return Advice(why, shlex.join([words[0], "audit", words[2], *kept]))


def _again(report: Mapping[str, Any], goes_on: bool = False, **settings: float) -> str:
    """The run's own command with other settings. Only a longer run `goes_on` in the same folder."""
    values = {name: f"{value:.10g}" for name, value in settings.items()}
    if not (words := _words(report)):
        changes = ", ".join(f"{name}={value}" for name, value in values.items())
        return f'Run(env, {f"profile.but({changes})" if changes else "profile"}, "runs/next").evaluate()'
    kept = [
        word
        for group in _options(words)
        if group[0] != "--out" and _get_assigned_setting(group) not in values
        for word in group
    ]
    # --set wins over a flag of the same meaning, so the flags can stay.
    changed = [word for name, value in values.items() for word in ("--set", f"{name}={value}")]
    return shlex.join([*kept, *changed, "--out", _folder(words) + ("" if goes_on else "-next")])


def _get_assigned_setting(option: list[str]) -> str | None:
    """Return the setting that a `--set` or `--trl` option assigns, or None for any other option."""
    name = option[-1].partition("=")[0].strip()
    return {"--set": name, "--trl": OUR_NAMES.get(name)}.get(option[0])


def _words(report: Mapping[str, Any]) -> list[str]:
    """The run's command, with `--flag=value` as two words. Empty if the run was made from Python."""
    try:
        words = shlex.split(redact_command(report.get("run", {}).get("command") or ""))
    except ValueError:
        return []
    if words[1:2] != ["run"] or len(words) < 3:
        return []
    return [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]


def _options(words: list[str]) -> list[list[str]]:
    """Each flag with its value. `--reward-range` has two, and any other word stands alone."""
    groups: list[list[str]] = []
    for word in words:
        flag = groups[-1][0] if groups else ""
        room = 3 if flag == "--reward-range" else 2
        if flag.startswith("--") and not word.startswith("--") and len(groups[-1]) < room:
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _folder(words: list[str]) -> str:
    named = [group[-1].rstrip("/\\") for group in _options(words) if group[0] == "--out"]
    return named[-1] if named else "RUN_FOLDER"


def _setting(report: Mapping[str, Any], name: str, usual: float) -> float:
    return report.get("run", {}).get("profile", {}).get(name, usual)
