"""What `compare_runs` found, as text and as a figure."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from grpo_course.support.figures import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, Picture, label
from grpo_course.views.plots import WINDOW, as_written, score_range, smooth
from grpo_course.views.sentences import lead_text

STANDINGS = {
    "ahead": "ahead of",
    "behind": "behind",
    "level": "level with",
    "unclear": "not clearly apart from",
}
PANELS = {  # curve: (title, what is up the side)
    "reward": ("Training reward", f"mean of the last {WINDOW} steps"),
    "score": ("Task score, sampled", f"mean of the last {WINDOW} steps"),
    "validation": ("Task score, on validation", "greedy"),
}


def comparison_text(comparison: Mapping[str, Any]) -> str:
    runs = comparison["runs"]
    first, *others = runs
    parts = []
    if comparison["settings"]:
        cells = {
            key: {name: "-" if value is None else str(value) for name, value in values.items()}
            for key, values in comparison["settings"].items()
        }
        parts.append(f"Settings that differ\n{pd.DataFrame.from_dict(cells, orient='index').to_string()}")
    elif others:
        parts.append("The settings are the same.")
    rows = {
        (name, seed["seed"]): {
            "test score": f"{seed['score']:.3f}",
            "passed": "yes" if seed["passed"] else "no",
            "steps": seed["steps"],
            "minutes": f"{seed['minutes']:.1f}",
        }
        for name, run in runs.items()
        for seed in run["seeds"]
    }
    index = pd.MultiIndex.from_tuples(rows, names=["run", "seed"])
    parts.append(pd.DataFrame(list(rows.values()), index).to_string())
    lines = [_score_line(name, run) for name, run in runs.items()]
    lines += [_lead_line(name, runs[name], first) for name in others]
    if others:
        lines.append("The intervals cover the luck of the test episodes, and not that of training.")
        seeded = all(run["spread"] is not None for run in runs.values())
        lines.append(
            "Hold a lead against the spread over seeds" + ("." if seeded else ", from `run --seeds 3`.")
        )
    return "\n\n".join([*parts, "\n".join(lines)])


def _score_line(name: str, run: Mapping[str, Any]) -> str:
    line = (
        f"{name}: {run['score']:.3f} ({run['low']:.3f} to {run['high']:.3f}) on {run['episodes']} episodes."
    )
    if run["spread"] is None:
        return line
    scores = [seed["score"] for seed in run["seeds"]]
    return (
        f"{line} Its {len(scores)} seeds range from {min(scores):.3f} to {max(scores):.3f}, with a standard "
        f"deviation of {run['spread']:.3f}, and {sum(seed['passed'] for seed in run['seeds'])} passed."
    )


def _lead_line(name: str, run: Mapping[str, Any], first: str) -> str:
    if "unpaired" in run:
        return f"{name} can't be paired with {first}: {run['unpaired']}."
    lead = run["lead"]
    return (
        f"{name} is {STANDINGS[lead['standing']]} {first}: {lead_text(lead)}, paired on {lead['episodes']}."
    )


def plot_comparison(comparison: Mapping[str, Any]) -> Picture:
    """A colour for each run, and a line for each of its seeds."""
    runs = comparison["runs"]
    colours = dict(zip(runs, cycle([BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY]), strict=False))
    seeds = [(name, seed) for name, run in runs.items() for seed in run["seeds"]]
    panels = [curve for curve in PANELS if any(seed["curves"][curve] for _, seed in seeds)]
    figure = Picture(4 * (len(panels) + 1), 3.8)
    *axes, test = figure.subplots(1, len(panels) + 1, squeeze=False)[0]
    for ax, curve in zip(axes, panels, strict=True):
        drawn = []
        for name, seed in seeds:
            points = pd.DataFrame(seed["curves"][curve], columns=["step", "value"], dtype=float)
            values = points["value"] if curve == "validation" else smooth(points["value"])
            ax.plot(points["step"], values, "o-" if curve == "validation" else "-", color=colours[name], ms=4)
            drawn += values.tolist()
        limits = {} if curve == "reward" else {"ylim": score_range(drawn, 0.03)}
        label(ax, PANELS[curve][0], "GRPO step", PANELS[curve][1], **limits)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))

    bars = []
    for place, (name, run) in enumerate(runs.items()):
        ends = [[max(0, run["score"] - run["low"])], [max(0, run["high"] - run["score"])]]
        bars.append(test.bar(place, run["score"], 0.6, yerr=ends, color=colours[name], capsize=3))
        if run["spread"] is not None:
            scores = [seed["score"] for seed in run["seeds"]]
            test.plot([place + 0.15] * len(scores), scores, "o", color="black", mfc="white", ms=5)
    shown = [*(run[end] for run in runs.values() for end in ("low", "high")), *(s["score"] for _, s in seeds)]
    dots = ", and each seed" if len(seeds) > len(runs) else ""
    label(test, "Test score", "", f"with 95% interval{dots}", xticks=[], ylim=score_range(shown, 0.03))
    figure.legend(bars, list(runs), loc="outside lower center", ncols=min(4, len(runs)), frameon=False)
    return as_written(figure)
