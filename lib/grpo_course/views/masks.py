"""Show which tokens of a whole episode carry loss."""

import html
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from grpo_course.training.rollouts import Rollout

STYLES = {0: "color:#555", 1: "background:#ffe3a3;color:#000;font-weight:bold"}


@dataclass(frozen=True)
class Coloured:
    """Runs of text, each with its mask. A notebook colours them; a terminal brackets the policy's."""

    runs: tuple[tuple[int, str], ...]

    def _repr_html_(self) -> str:
        spans = "".join(f'<span style="{STYLES[own]}">{html.escape(text)}</span>' for own, text in self.runs)
        return f'<pre style="white-space:pre-wrap;background:#fff;padding:8px">{spans}</pre>'

    def __repr__(self) -> str:
        return "".join(f"[[{text}]]" if own else text for own, text in self.runs)


def show_mask(rollout: Rollout, tokenizer: Any) -> Coloured:
    """The transcript that the trainer is given, with the policy's own tokens picked out."""
    runs = groupby(zip(*rollout.transcript(), strict=True), key=lambda pair: pair[1])
    return Coloured(tuple((own, tokenizer.decode([token for token, _ in run])) for own, run in runs))
