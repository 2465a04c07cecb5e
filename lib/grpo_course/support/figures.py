"""The canvas and colours of every figure. No pyplot, so they need no screen and show only once."""

import io
import warnings
from typing import Any

from cycler import cycler
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which survives the common kinds of colour blindness.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
SKY = "#56B4E9"
RED = "#D55E00"
PINK = "#CC79A7"
GREY = "#999999"


class Picture(Figure):
    """A figure that a notebook can show, whether or not pyplot has been loaded."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(data := io.BytesIO(), format="png", dpi=90)
        return data.getvalue()


def label(ax: Axes, title: str, x: str, y: str, **limits: Any) -> None:
    ax.set(title=title, xlabel=x, ylabel=y, **limits)
    ax.spines[["top", "right"]].set_visible(False)


def set_style() -> None:
    """Give a lesson's own plots the course's colours, and its tables room for a whole reply."""
    import pandas as pd

    rcParams["axes.prop_cycle"] = cycler(color=[BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY])
    rcParams["axes.spines.top"] = rcParams["axes.spines.right"] = rcParams["legend.frameon"] = False
    pd.set_option("display.max_colwidth", 130)
    pd.set_option("display.html.use_mathjax", False)  # or a reply with two dollar signs would be typeset
    # Lessons keep these names, because the transformers that Unsloth accepts lacks their replacements.
    old_names = "gradient_checkpointing|is_gradient_checkpointing|past_key_values"
    warnings.filterwarnings("ignore", f"`({old_names})` is deprecated", FutureWarning)
