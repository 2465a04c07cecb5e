"""What a report says that the model learned."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from grpo_course.core.verdict import depends_on_seen_prompts, has_enough, is_held_out, shown, standing_of

ONE_ACTION = 0.95  # of the valid replies: with this share, the policy is a constant
FEWEST_REPLIES = 5  # to say so
MORE_VALID = 0.2  # a rise in valid replies that counts as learning the format
FEWER_CUT_OFF = 0.5  # a fall in cut-off replies that could be the whole gain


class Learned(NamedTuple):
    kind: str  # task, brevity, constant, format, worse, nothing or unknown
    why: str


def what_was_learned(report: Mapping[str, Any]) -> Learned:
    """The most that the test shows of `trained`. Falling below where it began comes before all else."""
    policies = shown(report)
    trained = policies["trained"]
    standing = {name: standing_of(report, name) for name in policies if name != "trained"}
    before = [name for name in ("base", "warm_start") if name in policies]

    for name in before:
        if standing[name] == "behind":
            fall = f"{policies[name]['score']:.2f} ({name}) to {trained['score']:.2f}"
            return Learned("worse", f"training made the model worse, from {fall}.")

    share = trained.get("top_action_share") or 0
    replies = trained["episodes"] * trained.get("steps", 1) * trained["valid_rate"]
    beats_constant = standing.get("constant") == "ahead"
    if share >= ONE_ACTION and replies >= FEWEST_REPLIES and not beats_constant:
        return Learned("constant", f"a constant. One action makes up {share:.0%} of its valid replies.")
    # Trailing the constant settles it, even on a test that could never show a success.
    is_informative = has_enough(report) and is_held_out(report) and not depends_on_seen_prompts(report)
    settled = standing.get("constant") == "behind" or is_informative
    if not (before and settled):
        return Learned("unknown", "this test can't tell.")

    start = before[0]
    # A model that never reached its answer may have known it all along.
    cut_off, still = (_cut_off_share(policies[name]) for name in (start, "trained"))
    baselines = [name for name in ("constant", "random") if name in policies]
    not_beaten = [name for name in baselines if standing[name] != "ahead"]
    leads = standing[start] == "ahead" and not not_beaten
    if leads and before == ["base"] and cut_off - still > FEWER_CUT_OFF:
        return Learned(
            "brevity",
            f"to finish in time, and perhaps the task. {cut_off:.0%} of {start}'s replies were cut off, and "
            f"{still:.0%} of trained's. To test the skill alone, ask for only the answer with --system, or "
            "raise --reply-tokens.",
        )
    gain = f"Its score is {trained['score']:.3f}, {_describe_gain(report, start)}"
    if leads and beats_constant:
        best = max(baselines, key=lambda name: policies[name]["score"])
        why = f"to use the prompt. {gain} and {_describe_gain(report, best)}, which ignores the prompt."
        if standing.get("warm_start", "ahead") != "ahead":
            why += " The test shows no gain from GRPO over the warm start."
        return Learned("task", why)
    # Replies that a decoder forced to be valid say nothing of what the model knows.
    was = policies[start]["valid_rate"]
    now = trained["valid_rate"]
    forced = "trained" in report.get("constrained", ())
    format_learned = now - was >= MORE_VALID and not forced
    rise = f"Valid replies rose from {was:.0%} to {now:.0%}"
    if leads:  # and no constant was played
        if forced and now - was >= MORE_VALID:
            return Learned("unknown", f"this test can't tell. Decoding alone may give its lead over {start}.")
        if format_learned:
            return Learned(
                "unknown", f"the format, and perhaps the task. {rise}, and no constant was played."
            )
        return Learned("task", f"to score higher. {gain}. No constant was played.")
    rival = next(iter(not_beaten), start)
    if format_learned:
        return Learned("format", f"only the format can be shown. {rise}, but it does not beat {rival}.")
    return Learned("nothing", f"nothing of the task can be shown, since it does not beat {rival}.")


def _describe_gain(report: Mapping[str, Any], name: str) -> str:
    return f"{report['comparisons'][name]['difference']:.3f} above {name}"


def _cut_off_share(policy: Mapping[str, Any]) -> float:
    replies = policy["episodes"] * policy.get("steps", 1)
    return policy["problems"].get("truncated", 0) / replies
