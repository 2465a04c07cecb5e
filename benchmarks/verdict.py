"""Simulate the verdict: how often it passes a model that is no better, and one that is.

    python benchmarks/verdict.py [--trials N] [--json]

Each trial draws scores for `trained` and one rival, and puts them through the library's own rule. A run has
several rivals and must beat them all, so one rival is the worst case for a false pass.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from grpo_course.core.episodes import Trajectory, Turn
from grpo_course.core.repeats import distinct_episodes
from grpo_course.core.verdict import FEWEST_EPISODES, MOST_DOUBT, compare, doubt
from numpy.random import Generator

# The scores of `trained` and of its rival, and each episode's prompt. None: the prompts all differ.
Draw = tuple[np.ndarray, np.ndarray, np.ndarray | None]
Shape = Callable[[Generator, int, float], Draw]


def smooth(rng: Generator, n: int, lead: float) -> Draw:
    """Like the building: days differ, and the paired lead has a spread of 0.1."""
    rival = rng.uniform(0.35, 0.55, n)
    return np.clip(rival + rng.normal(lead, 0.1, n), 0, 1), rival, None


def right_or_wrong(rng: Generator, n: int, lead: float) -> Draw:
    """Accuracy near a half, with unrelated mistakes: the noisiest that scores of 0 and 1 can be."""
    return 1.0 * (rng.random(n) < 0.5 + lead / 2), 1.0 * (rng.random(n) < 0.5 - lead / 2), None


def survival(rng: Generator, n: int, lead: float) -> Draw:
    """Like CartPole: mostly a short life, and sometimes one that lasts to the cap."""
    ours, theirs = (np.where(rng.random(n) < p, 1, rng.beta(2, 8, n)) for p in (0.2 + lead / 0.8, 0.2))
    return ours, theirs, None


def rare_losses(rng: Generator, n: int, lead: float, rate: float) -> Draw:
    """A small gain on most episodes, and on the others a score of 0 against 1."""
    lost, gain = rng.random(n) < rate, (rate + lead) / (1 - rate)
    return np.where(lost, 0, 0.5 + gain), np.where(lost, 1, 0.5), None


def rounding(rng: Generator, n: int, lead: float) -> Draw:
    rival = rng.uniform(0.2, 0.8, n)
    return rival + 1e-12 + lead, rival, None


def repeated(rng: Generator, n: int, lead: float, cases: int, skew: float = 0) -> Draw:
    """A few fixed cases, on which each policy's scores are drawn afresh in every trial."""
    weights = np.arange(1.0, cases + 1) ** -skew
    met = rng.choice(cases, n, p=weights / weights.sum())
    ours, theirs = rng.uniform(0, 0.7, (2, cases))
    return ours[met] + lead, theirs[met], met


def chance(rng: Generator, n: int, lead: float, openings: int) -> Draw:
    """Like Blackjack: prompts come up again and again, and luck that no prompt shows decides the result."""
    met = rng.integers(openings, size=n)
    odds = np.linspace(0.2, 0.6, openings + 2)[met + 1]
    return 1.0 * (rng.random(n) < odds + lead), 1.0 * (rng.random(n) < odds), met


class Case(NamedTuple):
    name: str
    shape: Shape
    episodes: int
    lead: float | None  # at which power is measured; None where no lead should pass


CASES = [
    Case("smooth", smooth, 30, 0.14),
    Case("smooth", smooth, 100, 0.05),
    Case("right or wrong", right_or_wrong, 30, 0.4),
    Case("right or wrong", right_or_wrong, 100, 0.22),
    Case("right or wrong", right_or_wrong, 300, 0.125),
    Case("survival", survival, 100, 0.17),
    Case("survival", survival, 300, 0.1),
    Case("total loss in 5%", partial(rare_losses, rate=0.05), 30, 0.25),
    Case("total loss in 10%", partial(rare_losses, rate=0.1), 30, 0.35),
    Case("total loss in 1%", partial(rare_losses, rate=0.01), 100, 0.07),
    Case("total loss in 1%", partial(rare_losses, rate=0.01), 300, 0.03),
    Case("rounding error", rounding, 30, 0.12),
    Case("one episode", smooth, 1, None),
    Case("5 cases, repeated", partial(repeated, cases=5), 30, None),
    Case("40 cases, repeated", partial(repeated, cases=40), 200, 0.21),
    Case("100 cases, a few of them common", partial(repeated, cases=100, skew=1), 500, 0.3),
    Case("chance, 1 opening", partial(chance, openings=1), 300, 0.125),
    Case("chance, 200 openings", partial(chance, openings=200), 2000, 0.05),
]


def passes(ours: np.ndarray, theirs: np.ndarray, prompts: np.ndarray | None) -> bool:
    labels = None
    if prompts is not None:
        turns = {p: (Turn(str(p), "", 0.0, {}, {}, (), None),) for p in set(prompts.tolist())}
        labels = distinct_episodes(
            [
                Trajectory("", "", 0, "", "", score, turns[p])
                for score, p in zip(own.tolist(), prompts.tolist(), strict=True)
            ]
            for own in (ours, theirs)
        )
    if len(ours if labels is None else set(labels)) < FEWEST_EPISODES:
        return False
    # Asking for the doubt first only spares the bootstrap where it could not change the answer.
    if doubt(ours - theirs, labels) > MOST_DOUBT:
        return False
    return compare(ours.tolist(), theirs.tolist(), labels)["standing"] == "ahead"


def pass_rate(case: Case, lead: float, trials: int) -> float:
    rng = np.random.default_rng(0)
    return sum(passes(*case.shape(rng, case.episodes, lead)) for _ in range(trials)) / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=1000, help="with no lead; a quarter as many with one")
    parser.add_argument("--json", action="store_true")
    args, rows = parser.parse_args(), []
    for case in CASES:
        false = pass_rate(case, 0, args.trials)
        power = pass_rate(case, case.lead, max(1, args.trials // 4)) if case.lead else None
        rows.append(
            {
                "shape": case.name,
                "episodes": case.episodes,
                "false_passes": false,
                "lead": case.lead,
                "power": power,
            }
        )
        if not args.json:
            found = "" if power is None else f"{power:.0%}"
            print(
                f"| {case.name} | {case.episodes:,} | {false:.1%} | {case.lead or ''} | {found} |", flush=True
            )
    if args.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
