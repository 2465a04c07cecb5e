"""Which episodes of a test are the same one again, and so are no new evidence."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from grpo_course.core.episodes import Trajectory
from grpo_course.core.identifiers import SCORE_DIGITS, PromptMask, find_identifier_mask

FEW_OUTCOMES = 4  # such as a loss, a draw, a win and a bonus: so few that equal scores are coincidence
MANY_COURSES = 30  # from one opening: so many that chance makes them, not a short list of scenarios


def distinct_episodes(played: Iterable[Sequence[Trajectory]]) -> list[int]:
    """A label for each episode, from every policy's play of it. Repeats share a label.

    Two seeds are one episode if no policy could tell them apart: it met the same prompts and earned the same
    score. A policy that is right on such an episode is right on all its copies, so they count once.
    A serial number in the prompt does not tell two seeds apart.

    Games of chance are the exception. Two hands of Blackjack may read alike and still be two deals, and
    merging them would throw away real evidence. So where an opening is seen to be followed by luck, each
    of its episodes counts.
    """
    policies = list(played)
    mask = find_identifier_mask(policies)
    openings = [(mask(t.system), mask(t.turns[0].prompt) if t.turns else "") for t in policies[0]]
    courses = list(zip(*(_courses(own, mask) for own in policies), strict=True))

    after: dict[Hashable, set[Hashable]] = defaultdict(set)
    for opening, course in zip(openings, courses, strict=True):
        after[opening].add(course)
    lucky = {opening for opening, seen in after.items() if len(seen) >= MANY_COURSES}
    if len({round(t.score, SCORE_DIGITS) for own in policies for t in own}) <= FEW_OUTCOMES:
        lucky.update(openings[i] for own in policies for i in find_stochastic_episodes(own, mask))

    labels: dict[Hashable, int] = {}
    return [
        labels.setdefault(i if opening in lucky else (opening, course), len(labels))
        for i, (opening, course) in enumerate(zip(openings, courses, strict=True))
    ]


def _courses(trajectories: Sequence[Trajectory], mask: PromptMask) -> list[Hashable]:
    """What the environment did in each episode, for as long as the policy is not what made it differ.

    A policy such as `random` answers one history in several ways, and would make every repeat look new.
    """
    # Each history gets a number, so that a long episode costs no more than its length.
    numbers: dict[tuple[int, str], int] = {}
    replies: dict[int, set[str]] = defaultdict(set)
    paths = []
    for trajectory in trajectories:
        history = -1
        path = []
        for turn in trajectory.turns:
            history = numbers.setdefault((history, mask(turn.prompt)), len(numbers))
            path.append(history)
            replies[history].add(turn.reply)
        paths.append(path)
    return [
        next(
            (h for h in path if len(replies[h]) > 1),
            (tuple(path[-1:]), round(trajectory.score, SCORE_DIGITS)),
        )
        for path, trajectory in zip(paths, trajectories, strict=True)
    ]


def find_stochastic_episodes(trajectories: Sequence[Trajectory], mask: PromptMask) -> list[int]:
    """The episodes whose very prompts and replies earned another score on another seed."""
    transcripts = [tuple((mask(turn.prompt), turn.reply) for turn in t.turns) for t in trajectories]
    scores = defaultdict(set)
    for transcript, trajectory in zip(transcripts, trajectories, strict=True):
        scores[transcript].add(round(trajectory.score, SCORE_DIGITS))
    return [i for i, transcript in enumerate(transcripts) if len(scores[transcript]) > 1]
