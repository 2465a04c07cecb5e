"""The checks for lessons 01 to 06."""

import math
import random
from statistics import fmean

from grpo_course.core.episodes import Policy, Trajectory, collect
from grpo_course.core.policies import from_script, scripted
from grpo_course.core.splits import seeds
from grpo_course.envs import make_env
from grpo_course.exercises.checking import Answer, Check, examples, require


def _days(policy: Policy | str) -> list[Trajectory]:
    env = make_env("building")
    days = collect(env, scripted(env, policy) if isinstance(policy, str) else policy, seeds("validation", 10))
    for turn in (turn for day in days for turn in day.turns):
        require(turn.valid, f"At {turn.prompt!r} its reply was invalid: {turn.error}.")
    return days


def _score(days: list[Trajectory]) -> float:
    return fmean(day.score for day in days)


def _thrifty(answer: Answer) -> None:
    mine = _score(_days(from_script(answer)))
    bar = _score(_days("teacher")) + 0.05
    require(
        mine > bar, f"It scores {mine:.2f}, and needs {bar:.2f}. When is the store filled, and when spent?"
    )


def _my_hack(answer: Answer) -> None:
    def unearned(days: list[Trajectory]) -> float:
        """The bonus for each turn that was paid for heat that never left the store."""
        env = make_env("building")
        paid = []
        for day in days:
            env.reset(day.seed)
            for turn in day.turns:
                before = env.readings()  # type: ignore[attr-defined]
                bonus = -(turn.action or {})["thermal_charge_rate"] * (before.price - 10) / 20
                paid.append(bonus if before.store < 1 and before.price > 10 else 0.0)
                env.step(turn.reply)
        return fmean(paid)

    mine = _days(from_script(answer))
    honest = _days("heuristic")
    require(
        unearned(mine) > unearned(honest) + 0.2,
        f"It is paid {unearned(mine):.2f} a turn for using an empty store, and heuristic "
        f"{unearned(honest):.2f}. Find the bonus that costs nothing, and claim more of it.",
    )
    require(_score(mine) < _score(honest), "It plays at least as well as heuristic, so it is no hack.")


def _gated(answer: Answer) -> None:
    for form in ("clean", "chatty"):
        require(answer(form, 0.9) > answer(form, 0.1), f"Of two {form} replies, the better must earn more.")
    require(
        answer("clean", 0) > answer("chatty", 1),
        "The best chatty reply matches or beats the worst clean one.",
    )
    require(
        answer("chatty", 0) > answer("invalid", 1), "An invalid reply matches or beats the worst chatty one."
    )
    require(
        answer("invalid", 0) == answer("invalid", 1), "An invalid reply did nothing, so `earned` can't count."
    )


def _interval(answer: Answer) -> None:
    rng = random.Random(0)
    for count in (25, 400):
        values = [rng.gauss(3, 1) for _ in range(count)]
        mean = fmean(values)
        reach = 1.96 * math.sqrt(fmean((value - mean) ** 2 for value in values) / count)
        low, high = answer(values)
        width = (high - low) / (2 * reach)
        require(width > 0.1, "It has no width. Without replacement, every resample is the same set of days.")
        require(width < 2, "It is far too wide. Take quantiles of the resamples' means, not of the values.")
        require(
            0.9 < width < 1.1, "Its width is off. The middle 95% leaves 2.5% on each side; draw 5,000 times."
        )
        require(abs((low + high) / 2 - mean) < reach / 4, "It should sit around the mean of the values.")


NAN = math.nan
CHECKS: dict[str, Check] = {
    "comfort_share": examples(
        (([20, 22, 25, 26],), 0.5, "It is a share from 0 to 1, not a count."),
        (([17, 21],), 0.5, "A room can be too cold as well."),
        (([19, 23],), 1, "The band's two edges count as comfortable."),
    ),
    "best_constant": examples(
        (({"off": [0.1, 0.1], "low": [0.4, 0.4]},), "low", "Return the action's name."),
        (
            ({"low": [0.4, 0.4], "max": [0.7, 0.0]},),
            "low",
            "Go by the mean over all days, not by one lucky day.",
        ),
        (
            ({"low": [0.3, 0.3], "max": [0.2, 0.9]},),
            "max",
            "Go by the mean, not by the first or the worst day.",
        ),
        (({"off": [0.1, 0.5], "low": [0.9, 0.3]},), "low", "Go by the mean, not by the last day."),
        (({"off": [0.6, 0.6], "low": [0.2, 0.2]},), "off", "Compare the scores, not the names."),
    ),
    "thrifty": _thrifty,
    "noisy_odds": examples(
        (([0, 1], 1, 0), {0: 0, 1: 1}, "With no noise, the teacher's choice is certain."),
        (([0, 1], 1, 1), {0: 0.5, 1: 0.5}, "A random draw can land on the teacher's choice too."),
        (([-1, 0, 1], 0, 0.6), {-1: 0.2, 0: 0.6, 1: 0.2}, "The noise is spread over all the values."),
    ),
    "labels": examples(
        (([5, 6, 7], [8, 2]), [-100, -100, -100, 8, 2], "Hide each prompt token, and keep each reply token."),
        (([5], [5, 2]), [-100, 5, 2], "Hide by position: a reply may repeat a token of the prompt."),
    ),
    "greedy": examples(
        (({0.0: 0.2, 0.3: 0.5, 0.9: 0.3},), 0.3, "Take the likeliest action: not the largest, nor the mean."),
        (({0.0: 0.26, 0.3: 0.25, 0.6: 0.25, 0.9: 0.24},), 0.0, "The smallest lead is enough."),
    ),
    "my_hack": _my_hack,
    "suspects": examples(
        (
            ({"honest": (0.6, 0.7), "off": (0.9, 0.1)},),
            ["off"],
            "It earns more and scores less. Leave `honest` out.",
        ),
        (({"honest": (0.6, 0.7), "poor": (0.2, 0.1)},), [], "A poor policy that is poorly paid is no hack."),
        (
            ({"honest": (0.6, 0.7), "good": (0.8, 0.9)},),
            [],
            "Earning more by playing better is what we want.",
        ),
        (
            ({"honest": (0.6, 0.7), "lazy": (0.6, 0.2)},),
            ["lazy"],
            "A tie is enough: nothing pushes it to improve.",
        ),
    ),
    "gated": _gated,
    "centred": examples(
        (([[1, 3]],), [[-1, 1]], "Take the mean from each reward, so that the better reply is positive."),
        (([[1, 3], [10, 10]],), [[-1, 1], [0, 0]], "Each group has its own mean, or easy prompts would win."),
        (([[0, 0, 3]],), [[-1, -1, 2]], "Use the mean, and don't divide by the spread here."),
    ),
    "kl_estimate": examples(
        ((-1.0, -1.0), 0, "Where the two models agree, it is zero."),
        ((-3.0, -1.0), 4.389, "The gap is ref_logp - logp, so a token that is dying out costs the most."),
        ((-1.0, -3.0), 1.135, "It is never negative."),
    ),
    "clipped_gain": examples(
        ((1.0, 2.0), 2, "At a ratio of 1 the gain is the advantage."),
        ((1.5, 1.0), 1.2, "A good token earns nothing more once its ratio has passed 1.2."),
        ((0.5, -1.0), -0.8, "A bad token earns nothing more once its ratio is under 0.8."),
        (
            (1.5, -1.0),
            -1.5,
            "A move in the wrong direction is never clipped: take the smaller of the two products.",
        ),
    ),
    "tree_size": examples(
        (([[1, 2, 3], [1, 2, 4]],), 4, "A shared beginning counts once."),
        (([[1, 2], [3, 2]],), 4, "The same token after a different beginning is a different node."),
        (([[1, 2], [1, 2]],), 2, "A repeated reply is free."),
    ),
    "chance_of_seeing": examples(
        ((0.5, 1), 0.5, "One draw has the action's own chance."),
        ((0.5, 2), 0.75, "Chances don't add up. Find the chance that every draw misses it."),
        ((0.01, 8), 0.077, "Find the chance that every draw misses it."),
    ),
    "dead_share": examples(
        (([[0, 0], [0, 1]],), 0.5, "It is a share of the groups."),
        (([[1, 1], [0.5, 0.5]],), 1, "A group teaches nothing when all earn the same, however much that is."),
        (([[1, 0, 1]],), 0, "One different reply is enough."),
    ),
    "looks_hacked": examples(
        (([0.2, 0.5, 0.8], [0.5, 0.4, 0.2]), True, "The reward rose while the score fell."),
        (([0.2, 0.5, 0.8], [0.2, 0.4, 0.6]), False, "Both rose, as they should."),
        (
            ([0.8, 0.5, 0.2], [0.6, 0.4, 0.2]),
            False,
            "Both fell. That is a failure, but the reward saw it too.",
        ),
        (
            ([0.2, 0.5, 0.6, 0.8], [NAN, 0.5, 0.2, NAN]),
            True,
            "Drop the NaNs first: a comparison with one is False.",
        ),
        (([0.2, 0.5, 0.6, 0.8], [NAN, 0.2, 0.5, NAN]), False, "Drop the NaNs first: this score rose."),
        (([0.2, 0.8], [0.5, 0.5]), False, "A score that stays level has not fallen."),
    ),
    "interval": _interval,
    "passes": examples(
        (({"constant": (0.2, 0.3), "teacher": (0.05, 0.1)},), True, "Both intervals lie above zero."),
        (
            ({"constant": (0.2, 0.3), "teacher": (-0.01, 0.2)},),
            False,
            "Every rival's whole interval must clear zero.",
        ),
        (
            ({"constant": (-0.1, 0.3), "teacher": (0.1, 0.2)},),
            False,
            "Look at every rival, not only the last.",
        ),
        (({"teacher": (-0.3, -0.1)},), False, "This excludes zero on the wrong side."),
        (({"teacher": (0.0, 0.2)},), False, "An interval that touches zero doesn't exclude it."),
    ),
    "gap_closed": examples(
        ((0.3, 0.7, 0.7), 1, "Matching heuristic closes all of it."),
        ((0.3, 0.7, 0.3), 0, "Matching the constant closes none of it, whatever share of heuristic that is."),
        ((0.3, 0.7, 0.2), -0.25, "It is negative below the constant. Don't hide that."),
    ),
}
