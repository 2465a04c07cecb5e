"""Is there a signal to learn from, and is the policy using what it sees?"""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from grpo_course.core.curves import BLIND
from grpo_course.core.env import Step
from grpo_course.core.rewards import Judgement

WINDOW = 8  # steps that a symptom must last
SETTLING = 100  # steps in which the direct recipe is given no warnings
SYMPTOMS = {  # each with its cure under the warm_start recipe, and under the direct one
    "dead": (
        "The signal is dead: in most groups every reply gets the same reward, so there is nothing to learn "
        "from.",
        "Unless the task is solved, raise the warm start's noise. For late rewards, use the direct recipe.",
        "Unless the task is solved, give part marks in the score, or add easier episodes.",
    ),
    "blind": (
        "The policy ignores its observation: different prompts get the same mix of actions. The reward may "
        "still rise, but only towards the best constant.",
        "Warm-start from a teacher that reacts to the prompt.",
        "Check that the prompt holds what the right action depends on, in few words, and train for longer.",
    ),
    "invalid": (
        "Most replies are invalid, so GRPO can teach only the format.",
        "Lengthen the warm start.",
        "Use constrained decoding, and narrow the environment's reply_schema to the legal choices.",
    ),
    "cut off": (
        "Many replies run out of tokens.",
        "Lengthen the warm start, or raise max_reply_tokens.",
        "Raise max_reply_tokens, or cut_off_penalty.",
    ),
}


def batch_health(
    groups: Sequence[Sequence[Judgement]], by_prompt: Sequence[Sequence[Step]]
) -> dict[str, float]:
    """Figures for one GRPO step: from its groups, and from every step played, listed by its prompt."""
    replies = [judgement for group in groups for judgement in group]
    steps = [step for same in by_prompt for step in same]
    actions = [Counter(json.dumps(step.action) for step in same if step.valid) for same in by_prompt]
    spreads = [max(j.total for j in group) - min(j.total for j in group) for group in groups]
    terms = {f"term_{name}": fmean(j.terms[name] for j in replies) for name in replies[0].terms}
    if any(j.score is not None for j in replies) or not any(step.valid for step in steps):
        # The task's own score of the same replies, with no shaping. An invalid one is not played on.
        terms["score"] = fmean(j.score or 0.0 for j in replies)
    parts = {
        f"part_{name}": fmean(step.parts.get(name, 0.0) for step in steps)
        for name in dict.fromkeys(name for step in steps for name in step.parts)
    }
    return {
        "reward": fmean(j.total for j in replies),
        "format_reward": fmean(j.format for j in replies),
        "environment_reward": fmean(j.environment for j in replies),
        "valid": fmean(step.valid and "truncated" not in step.problems for step in steps),
        "truncated": fmean("truncated" in step.problems for step in steps),
        "extra_text": fmean("extra_text" in step.problems for step in steps),
        "no_spread": fmean(spread < 1e-6 for spread in spreads),
        "distinct_actions": len(set().union(*actions)),
        "dependence": _dependence(actions),
        **terms,
        **parts,
    }


def _dependence(groups: Sequence[Counter[str]]) -> float:
    """How much more often two replies agree when their prompt is the same than when it differs.

    Near 0 for a policy that ignores its prompt, whether it is constant or random. NaN if it can't be told.
    """
    everyone = sum(groups, Counter[str]())
    pairs = sum(g.total() * (g.total() - 1) for g in groups)
    all_pairs = everyone.total() * (everyone.total() - 1)
    agreeing = sum(n * (n - 1) for group in groups for n in group.values())
    all_agreeing = sum(n * (n - 1) for n in everyone.values())
    if not pairs or all_pairs == pairs:
        return math.nan
    return agreeing / pairs - (all_agreeing - agreeing) / (all_pairs - pairs)


def diagnose(log: Sequence[Mapping[str, float]]) -> list[str]:
    """What the last few steps say is wrong, in plain words."""
    if len(log) < WINDOW:
        return []
    valid, truncated, no_spread, dependence = (
        fmean([row[key] for row in log[-WINDOW:] if not math.isnan(row[key])] or [math.nan])
        for key in ("valid", "truncated", "no_spread", "dependence")
    )
    present = {
        "dead": no_spread > 0.75,
        "blind": dependence < BLIND,
        "invalid": valid < 0.5,
        "cut off": truncated > 0.2,
    }
    direct = "pull" in log[-1]
    if direct and (len(log) < SETTLING or log[-1].get("score", 0) > 0.95):
        return []  # an untrained model begins with most of these symptoms, and a solved task ends with some
    return [f"{symptom} {cures[direct]}" for name, (symptom, *cures) in SYMPTOMS.items() if present[name]]
