"""Grade stored test replies again, so that no score in a report comes from earlier code or arguments."""

import math
from collections.abc import Sequence

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Trajectory, finish
from grpo_course.core.policies import repeat
from grpo_course.support.errors import CourseError


def regrade_trajectories(
    env: Env, stored: Sequence[Trajectory], seeds: Sequence[int]
) -> list[Trajectory] | None:
    """Replay the replies of `stored` in `env`. Return None unless every prompt and score is reproduced.

    A changed score is not used as it is, because the reward may read token ids, which are not stored.
    """
    if [trajectory.seed for trajectory in stored] != list(seeds):
        return None
    regraded = []
    for trajectory in stored:
        try:
            replayed = _replay_trajectory(env, trajectory)
        except (
            CourseError
        ):  # if the missing token ids are not the cause, the model's own replies raise it too
            return None
        if replayed is None or not _has_same_score(replayed, trajectory):
            return None
        regraded.append(replayed)
    return regraded


def count_changed_scores(stored: Sequence[Trajectory], current: Sequence[Trajectory]) -> int:
    """Count the episodes that have the same seed, prompts and replies in both lists, but another score."""
    return sum(
        _get_transcript(old) == _get_transcript(new) and not _has_same_score(old, new)
        for old, new in zip(stored, current, strict=False)
    )


def _replay_trajectory(env: Env, trajectory: Trajectory) -> Trajectory | None:
    episode = Episode.start(env, trajectory.seed)
    for turn in trajectory.turns:
        if episode.done or episode.prompt != turn.prompt:
            return None
        episode.step(turn.said)
    if not episode.done or episode.env.system_prompt != trajectory.system:
        return None
    return finish([episode], repeat(), trajectory.policy)[0]


def _has_same_score(first: Trajectory, second: Trajectory) -> bool:
    return math.isclose(first.score, second.score, abs_tol=1e-9)


def _get_transcript(trajectory: Trajectory) -> tuple[int, list[tuple[str, str]]]:
    return trajectory.seed, [(turn.prompt, turn.reply) for turn in trajectory.turns]
