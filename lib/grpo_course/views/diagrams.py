"""The lessons' diagrams. They are figures, so that they show in Colab, on GitHub and in either theme."""

from dataclasses import dataclass

from matplotlib.colors import to_rgba

from grpo_course.support.errors import CourseError
from grpo_course.support.figures import GREY, ORANGE, SKY, Picture

COLOURS = {"model": SKY, "reward": ORANGE, "other": GREY}
WIDTH = 0.78  # of a box, where the next is 1 further on


@dataclass(frozen=True)
class Flow:
    """Boxes from left to right, each with its kind, its title and its text, and perhaps an arrow back."""

    boxes: list[tuple[str, str, str]]
    back: tuple[int, int, str] | None = None


FLOWS = {
    "reinforcement learning": Flow(
        [
            ("other", "prompt", "What is\n59 + 63?"),
            ("model", "policy", "the model samples\nseveral replies"),
            ("other", "replies", "122\n112\nLet's see..."),
            ("reward", "rewards", "1\n0\n0"),
        ],
        (3, 1, "update: make the better replies more likely"),
    ),
    "environment": Flow(
        [
            ("other", "prompt", "hour 0, price 6,\nroom 22.1"),
            ("model", "policy", "a model, a script\nor you"),
            ("other", "reply", "power 0.3,\nfill the store"),
            ("reward", "environment", "plays it, and\ngives a reward"),
        ],
        (3, 0, "the next prompt, until the episode ends and gets its score"),
    ),
    "GRPO step": Flow(
        [
            ("model", "1. sample", "a group of replies\nto each prompt"),
            ("reward", "2. score", "0.2  0.5  0.6  0.7"),
            ("reward", "3. advantage", "less the group's mean:\n-0.3  0  +0.1  +0.2"),
            ("model", "4. loss", "advantage times\nlog-probability,\nclipped, plus KL"),
        ],
        (3, 0, "one step of the optimiser"),
    ),
    "replay": Flow(
        [
            ("other", "a state", "is only its seed\nand the replies so far"),
            ("other", "a new connection", "resets with that seed,\nand sends them again"),
            ("other", "a check", "is every prompt\nthe same as before?"),
            ("reward", "one reply", "of the group is\nplayed and paid"),
        ],
        (3, 1, "the same again for the group's next reply, or after a failure"),
    ),
    "transcript": Flow(
        [
            ("other", "no loss", "alert auth"),
            ("model", "loss", "logs"),
            ("other", "no loss", "leak in heap"),
            ("model", "loss", "memory"),
            ("other", "and so on", "until it is\nresolved"),
            ("reward", "score", "only at\nthe end"),
        ],
        (5, 1, "which of the replies earned it?"),
    ),
    "reward model": Flow(
        [
            ("other", "labelled play", "scripts' replies, and\nwhat came of them"),
            ("reward", "reward model", "learns to predict\nthe label"),
            ("model", "policy", "is trained on\nthat prediction"),
            ("other", "new replies", "unlike any that\nwere labelled"),
        ],
        (3, 1, "it has to score these too, and nothing has tested it on them"),
    ),
    "credit": Flow(
        [
            ("other", "one state", "round 3, and the\ncustomers to come"),
            ("model", "a group", "ship 0, 3, 6 or 9,\neach on its own fork"),
            ("other", "continuation", "a script or the model\nplays on"),
            ("reward", "return", "the profit up to\nthe horizon"),
        ],
        (3, 1, "the forks differ only in that reply, so it gets the credit"),
    ),
    "constrained decoding": Flow(
        [
            ("model", "logits", "one for each token\nin the vocabulary"),
            ("other", "mask", "the schema allows\nvertical, horizontal"),
            ("model", "softmax", "over those alone:\n0.7  0.3"),
            ("other", "token", "is sampled, and the loss\nuses the same odds"),
        ],
        (3, 0, "the next choice; where only one token is allowed, it is just written"),
    ),
    "reasoning": Flow(
        [
            ("model", "base model", "can add two\nnumbers, at times"),
            ("other", "cold start (SFT)", "shows both forms:\nthinking, and not"),
            ("reward", "RLVR", "pays only for a\nright final answer"),
            ("other", "tests", "pass@k, length,\nharder sums,\nwhat it forgot"),
        ]
    ),
    "GRPO family": Flow(
        [
            ("reward", "baseline", "GRPO: the group's mean\nRLOO: the others' mean"),
            ("reward", "scale", "GRPO: the group's spread\nDr. GRPO, RLOO: none"),
            ("model", "ratio and clip", "GRPO: each token's\nDAPO: a higher ceiling\nGSPO: each reply's"),
            ("model", "average", "GRPO: by reply\nDAPO: by token\nDr. GRPO: a constant"),
        ]
    ),
    "tool call": Flow(
        [
            ("other", "user: no loss", "What is\n47 * 83?"),
            ("model", "model: loss", "calls\nmultiply(47, 83)"),
            ("other", "tool: no loss", "3901"),
            ("model", "model: loss", "3901"),
            ("reward", "reward", "1 if right, less\nthe call's price"),
        ],
        (4, 1, "both of the model's turns share the episode's advantage"),
    ),
    "diagnosis": Flow(
        [
            ("reward", "a signal?", "frac_reward_zero_std\nis below 1"),
            ("model", "whole replies?", "clipped_ratio\nis near 0"),
            ("model", "still exploring?", "entropy falls\nslowly"),
            ("reward", "the right thing?", "the score rises\nwith the reward"),
            ("other", "does it carry?", "it holds on\nfresh prompts"),
        ]
    ),
    "your own task": Flow(
        [
            ("other", "write", "an environment,\nor rows and a reward"),
            ("reward", "check and audit", "is it sound, and\ncan it be cheated?"),
            ("model", "train", "with no teacher"),
            ("reward", "test", "against constant\nand base"),
            ("other", "export", "a TRL script,\nan adapter, a GGUF"),
        ]
    ),
}


def diagram(name: str) -> Picture:
    if name not in FLOWS:
        raise CourseError(f"There is no diagram {name!r}. Choose from: {', '.join(FLOWS)}.")
    flow = FLOWS[name]
    figure = Picture(10.5, 2.0 if flow.back else 1.4)
    ax = figure.subplots()
    ax.set(xlim=(-0.45, len(flow.boxes) - 0.55), ylim=(-0.5 if flow.back else -0.03, 1.03))
    ax.axis("off")
    arrow = {"arrowstyle": "-|>", "color": "black", "shrinkA": 0, "shrinkB": 0}
    for x, (kind, title, text) in enumerate(flow.boxes):
        ax.bar(x, 1, WIDTH, color=to_rgba(COLOURS[kind], 0.22), edgecolor=COLOURS[kind])
        ax.text(x, 0.82, title, ha="center", va="center", weight="bold")
        ax.text(x, 0.37, text, ha="center", va="center", size=9.5)
        if x:
            ax.annotate("", (x - WIDTH / 2, 0.5), (x - 1 + WIDTH / 2, 0.5), arrowprops=arrow)
    if flow.back:
        start, end, words = flow.back
        ax.plot([start, start, end], [0, -0.25, -0.25], color="black", linewidth=1)
        ax.annotate("", (end, 0), (end, -0.25), arrowprops=arrow)
        ax.text((start + end) / 2, -0.4, words, ha="center", va="center")
    return figure
