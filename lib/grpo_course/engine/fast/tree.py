"""A prefix tree of token sequences: sequences that begin alike share their first nodes."""

from collections.abc import Iterable, Sequence

import numpy as np

ROOT = -1


class Tree:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []  # a node's position in its sequence
        self.children: dict[tuple[int, int], int] = {}  # (parent, token) -> node

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], node: int = ROOT) -> list[int]:
        """Follow `tokens` down from `node`, making nodes where there are none, and return the path."""
        path = []
        for token in tokens:
            parent = node
            node = self.children.get((parent, token), ROOT)
            if node == ROOT:
                node = self.children[parent, token] = len(self.tokens)
                self.tokens.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
            path.append(node)
        return path

    def find(self, tokens: Iterable[int]) -> list[int]:
        """The path of as many of these tokens as are here."""
        path = [ROOT]
        for token in tokens:
            if (path[-1], token) not in self.children:
                break
            path.append(self.children[path[-1], token])
        return path[1:]

    def merge(self, other: "Tree", nodes: Sequence[int]) -> list[int]:
        """Add some nodes of `other`, with their ancestors, and return the number that each has here."""
        here = {ROOT: ROOT}
        for node in nodes:
            line: list[int] = []
            while node not in here:
                line.insert(0, node)
                node = other.parents[node]
            here.update(zip(line, self.add([other.tokens[n] for n in line], here[node]), strict=True))
        return [here[node] for node in nodes]

    def visibility(self, start: int, stop: int) -> np.ndarray:
        """For nodes `start` to `stop`, a row each: True at the node itself and at its ancestors."""
        rows = np.zeros((stop - start, stop), dtype=bool)
        for row, node in zip(rows, range(start, stop), strict=True):
            parent = self.parents[node]
            if parent >= start:
                row[:] = rows[parent - start]
            elif parent != ROOT:
                row[self._line(parent)] = True
            row[node] = True
        return rows

    def _line(self, node: int) -> list[int]:
        """A node and its ancestors."""
        line = [node]
        parents = self.parents
        while (node := parents[node]) != ROOT:
            line.append(node)
        return line
