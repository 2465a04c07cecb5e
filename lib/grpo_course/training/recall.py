"""Finish an episode as the model would, without running the model.

To judge a reply by how its episode ends, something must play the remaining turns. The model itself would
take a pass for every turn of every fork, which is tens of times the cost of the step. So we remember what it
has lately replied, and answer a prompt with its replies to the most similar ones.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

KEPT_PROMPTS = 384
NEIGHBOURS = 4
MOST_FEATURES = 48
_PIECE = re.compile(r"(-?\d{1,15}(?:\.\d{1,15})?)|([^\W\d]+|[^\w\s,:])")
Feature = int | str | tuple[int, str]


def features(prompt: str) -> dict[Feature, float]:
    """The first number, the second and so on; which words appear; and which word stands in which place."""
    pieces = _PIECE.findall(prompt)
    words = [word for _, word in pieces if word]
    found: dict[Feature, float] = dict(enumerate(float(number) for number, _ in pieces if number))
    found.update(dict.fromkeys(words, 1.0))
    found.update(dict.fromkeys(enumerate(words), 1.0))
    return found


class Recall:
    """The replies that were sampled for the latest prompts, and a nearest-neighbour search over those."""

    def __init__(self) -> None:
        self.replies: dict[str, dict[str, int]] = {}  # prompt -> reply -> times, oldest prompt first
        self._features: dict[str, dict[Feature, float]] = {}
        self._index()

    def remember(self, groups: Sequence[tuple[str, Sequence[str]]]) -> None:
        for prompt, replies in groups:
            self.replies.pop(prompt, None)
            if replies:
                self.replies[prompt] = dict(Counter(replies))
        self.replies = dict(list(self.replies.items())[-KEPT_PROMPTS:])
        self._index()

    def likely(self, prompt: str) -> Counter[str]:
        """What the model said to this very prompt, or else to its nearest neighbours, and how often."""
        if prompt in self.replies or not self.replies:
            return Counter(self.replies.get(prompt, {}))
        own = features(prompt)
        point = np.array([own.get(name, 0.0) for name in self._names]) * self._scales
        distances = self._lengths - 2 * (self._points @ point)  # squared, less a constant
        found = Counter[str]()
        for row in distances.argsort(kind="stable")[:NEIGHBOURS].tolist():
            found.update(self._rows[row])
        return found

    def _index(self) -> None:
        """Weigh each feature by what it says about the reply, so that a ticket's number hardly counts."""
        self._features = {p: self._features.get(p) or features(p) for p in self.replies}
        self._rows = list(self.replies.values())
        if not self._rows:
            return
        seen = Counter(name for own in self._features.values() for name in own)
        names = [n for n, times in seen.most_common() if isinstance(n, int) or 1 < times < len(self._rows)]
        columns = {name: column for column, name in enumerate(names[: 10 * MOST_FEATURES])}
        points = np.zeros((len(self._rows), len(columns)))  # (prompts, features)
        for row, own in zip(points, self._features.values(), strict=True):
            for name in own.keys() & columns.keys():
                row[columns[name]] = own[name]
        common = [reply for reply, _ in Counter(r for row in self._rows for r in row).most_common(32)]
        odds = np.array([[row.get(reply, 0) / sum(row.values()) for reply in common] for row in self._rows])
        spread = points.std(0) + 1e-9
        standard = (points - points.mean(0)) / spread
        # A ridge regression on all features at once, so that those that say the same share a weight.
        ridge = standard.T @ standard + 0.1 * len(points) * np.eye(len(columns))
        weights = np.linalg.norm(np.linalg.solve(ridge, standard.T @ (odds - odds.mean(0))), axis=1)
        kept = (-weights).argsort(kind="stable")[:MOST_FEATURES]
        self._names = [names[column] for column in kept]
        self._scales = (weights / spread)[kept]
        self._points = points[:, kept] * self._scales
        self._lengths = (self._points**2).sum(1)

    def state_dict(self) -> dict[str, Any]:
        return {"replies": dict(self.replies)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replies = dict(state["replies"])
        self._index()
