"""A reward function in TRL's form may return None. That is no score, and a test must not take it for 0."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from grpo_course.core.episodes import Trajectory, Turn
from grpo_course.support.errors import CourseError

ABSTAINED = "abstained"  # a step's part: the function that gives the score returned None
Played = Mapping[str, Sequence[Trajectory]]


def is_unscored(turns: Sequence[Turn]) -> bool:
    return ABSTAINED in turns[-1].parts


def without_abstentions(played: Played) -> tuple[Played, dict[str, Any]]:
    """Drop each episode on which no reply was scored, and give other unscored replies the minimum score.

    Where only some policies are unscored, the function could not parse their replies. Dropping those episodes
    would let a policy skip the hard ones. The minimum is the lowest score in the test, or 0 if that is lower,
    so an unscored reply never outranks a scored one.
    """
    unscored = {name: [is_unscored(t.turns) for t in own] for name, own in played.items()}
    if not any(map(any, unscored.values())):
        return played, {}
    scored = [[t.turns[-1].valid and not is_unscored(t.turns) for t in own] for own in played.values()]
    kept = [
        index
        for index, flags in enumerate(zip(*unscored.values(), strict=True))
        if not any(flags) or any(own[index] for own in scored)
    ]
    if not kept:
        raise CourseError("The first reward function returned None for every test reply: there is no score.")
    minimum_score = min(0.0, *(t.score for own in played.values() for t in own))
    counts = {name: count for name, own in unscored.items() if (count := sum(own[index] for index in kept))}
    remaining = {
        name: [replace(own[i], score=minimum_score) if unscored[name][i] else own[i] for i in kept]
        for name, own in played.items()
    }
    summary = {"left_out": len(scored[0]) - len(kept), "scored_0": counts}
    return remaining, {"abstentions": summary | ({"minimum_score": minimum_score} if minimum_score else {})}
