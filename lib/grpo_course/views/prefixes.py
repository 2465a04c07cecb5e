"""Draw the prefix tree of a batch."""

from collections.abc import Sequence
from typing import Any

from grpo_course.engine.fast.tree import ROOT, Tree
from grpo_course.support.figures import BLUE, GREY, Picture


def plot_tree(sequences: Sequence[Sequence[int]], tokenizer: Any) -> Picture:
    """A box for each run of tokens that some sequences share, with how many of them share it."""
    tree = Tree()
    children: dict[int, list[int]] = {}
    users: dict[int, int] = {}
    for sequence in sequences:
        for node in tree.add(sequence):
            users[node] = users.get(node, 0) + 1
    for node, parent in enumerate(tree.parents):
        children.setdefault(parent, []).append(node)
    edges: list[tuple[list[int], list[float]]] = []
    boxes = []
    leaves = 0

    def place(node: int, column: int) -> float:
        nonlocal leaves
        run = [node]
        while len(below := children.get(run[-1], [])) == 1:
            run += below
        rows = [place(child, column + 1) for child in below]
        row = sum(rows) / len(rows) if rows else leaves
        leaves += not rows
        text = " ".join(tokenizer.decode([tree.tokens[n] for n in run]).split())
        text = text if len(text) <= 24 else f"{text[:9]} ... {text[-11:]}"
        boxes.append((column, row, f"{text}\n{len(run)} tokens, used {users[node]}x", users[node] > 1))
        edges.extend(([column, column + 1], [row, child]) for child in rows)
        return row

    for root in children[ROOT]:
        place(root, 0)
    columns = 1 + max(column for column, *_ in boxes)
    figure = Picture(max(8, 2.1 * columns), 1 + 0.45 * leaves)
    ax = figure.subplots()
    for xs, ys in edges:
        ax.plot(xs, ys, color=GREY, linewidth=1)
    for column, row, label, shared in boxes:
        frame = {"boxstyle": "round", "facecolor": "#dcecf7" if shared else "white", "edgecolor": BLUE}
        ax.text(column, row, label, ha="center", va="center", size=8, bbox=frame, parse_math=False)
    total = sum(map(len, sequences))
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(leaves - 0.4, -0.6))
    ax.set_title(f"{len(sequences)} sequences hold {total:,} tokens; their tree holds {len(tree):,}")
    ax.axis("off")
    return figure
