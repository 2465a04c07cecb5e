"""Measure how much of a test was seen in training."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo_course.core.episodes import Trajectory
from grpo_course.core.identifiers import PromptMask
from grpo_course.core.repeats import find_stochastic_episodes
from grpo_course.core.verdict import FEWEST_EPISODES, compare


def measure_overlap(
    played: Mapping[str, Sequence[Trajectory]],
    training_prompts: Iterable[str],
    mask: PromptMask,
    labels: Sequence[int],
    report: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the fraction of `trained`'s test prompts that are in `training_prompts`.

    In a deterministic single-turn task, a memorized reply gets a seen prompt's full score. There,
    `unseen_passes` says whether `trained` also beats `report["rivals"]` on the unseen prompts alone.
    """
    known = set(map(mask, training_prompts))
    seen = [[mask(turn.prompt) in known for turn in t.turns] for t in played["trained"]]
    overlap: dict[str, Any] = {"seen_fraction": fmean(flag for flags in seen for flag in flags)}
    single_turn = all(len(t.turns) == 1 for trajectories in played.values() for t in trajectories)
    stochastic = any(find_stochastic_episodes(trajectories, mask) for trajectories in played.values())
    if not overlap["seen_fraction"] or not single_turn or stochastic:
        return overlap

    unseen = [index for index, flags in enumerate(seen) if not flags[0]]
    unseen_labels = [labels[index] for index in unseen]
    scores = {name: [trajectories[index].score for index in unseen] for name, trajectories in played.items()}
    overlap["unseen_passes"] = len(set(unseen_labels)) >= FEWEST_EPISODES and all(
        compare(scores["trained"], scores[name], unseen_labels, report["test_number"])["standing"] == "ahead"
        for name in report["rivals"]
        if name in scores
    )
    return overlap
