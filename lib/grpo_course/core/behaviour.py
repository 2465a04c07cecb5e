"""What policies actually did, read from their transcripts."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from grpo_course.core.episodes import Trajectory

FEWEST_TURNS = 5


def habits(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """How varied a policy's actions are. A constant policy has one action, with a share of 1."""
    turns = [turn for trajectory in trajectories for turn in trajectory.turns]
    actions = Counter(json.dumps(turn.action) for turn in turns if turn.valid)
    return {
        "distinct_actions": len(actions),
        "top_action_share": max(actions.values()) / actions.total() if actions else None,
        "problems": dict(Counter(problem for turn in turns for problem in turn.problems)),
    }


def by_word(trajectories: Sequence[Trajectory]) -> dict[tuple[str, str], float]:
    """Each numeric field's mean over the turns whose prompt holds a word, for words that come and go."""
    turns = [turn for trajectory in trajectories for turn in trajectory.turns if turn.action]
    values = defaultdict(list)
    for turn in turns:
        for word in dict.fromkeys(re.findall(r"[a-z]{3,}", turn.prompt.lower())):
            for name, value in (turn.action or {}).items():
                if isinstance(value, int | float):
                    values[word, name].append(value)
    return {key: fmean(seen) for key, seen in values.items() if FEWEST_TURNS <= len(seen) < len(turns)}


def differences(before: Sequence[Trajectory], after: Sequence[Trajectory], most: int = 4) -> list[str]:
    """The largest changes from one policy to another, for their field's range, as sentences."""
    old = by_word(before)
    new = by_word(after)
    spans: dict[str, float] = {}
    for name in dict.fromkeys(name for _, name in new):
        seen = [mean for table in (old, new) for (_, field), mean in table.items() if field == name]
        spans[name] = max(seen) - min(seen) or 1.0
    change = {key: abs(new[key] - old[key]) / spans[key[1]] for key in new if key in old}
    return [
        f'When the prompt says "{word}", {name} averages {new[word, name]:.2f} '
        f"({before[0].policy}: {old[word, name]:.2f})."
        for word, name in sorted(change, key=change.__getitem__, reverse=True)[:most]
        if change[word, name] >= 0.1
    ]
