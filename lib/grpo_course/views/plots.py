"""Plots of reports, training logs and audits."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from grpo_course.checks.audit import Finding
from grpo_course.core.curves import Log, validation_curve
from grpo_course.core.evaluation import Report
from grpo_course.core.verdict import CONTROLS, distinct_count, shown
from grpo_course.support.figures import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, Picture, label
from grpo_course.views.sentences import constrained_line
from grpo_course.views.tables import report_table

MODEL_COLOURS = {"trained": BLUE} | dict.fromkeys(["base", "warm_start", *CONTROLS], SKY)
WINDOW = 10


def plot_report(reports: Report | Sequence[Report], log: Log | None = None) -> Picture:
    """One figure: policies by task, the training curves if there is a log, and the first report's table."""
    reports = [reports] if isinstance(reports, dict) else reports
    first = reports[0]
    rows = len(shown(reports[0]))
    curves = _curve_count(log) if log else 0
    figure = Picture(max(11, 3.2 * len(reports) + 5 * curves), 4.2 + 0.27 * rows)
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[3.8, 0.4 + 0.27 * rows])[:, 0]
    axes = top.subplots(1, len(reports) + curves, squeeze=False)[0]
    for ax, report in zip(axes, reports, strict=False):
        _scores(ax, report)
    if log:
        _curves(axes[len(reports) :], log)

    table = report_table(first).reset_index(names=f"policy, on {first['task']}")
    ax = bottom.subplots()
    ax.axis("off")
    drawn = ax.table(
        table.to_numpy().tolist(), colLabels=list(table.columns), cellLoc="center", bbox=(0, 0, 1, 1)
    )
    drawn.auto_set_font_size(False)
    drawn.auto_set_column_width(range(len(table.columns)))
    for (row, _), cell in drawn.get_celld().items():
        cell.set_edgecolor("#dddddd")
        cell.visible_edges = "B"
        cell.set_text_props(weight="bold" if row in (0, rows) else "normal", size=10, parse_math=False)
    if first.get("note"):
        figure.suptitle(first["note"], color=RED)
    if enforced := constrained_line(first):
        figure.supxlabel(enforced, size=10)
    return as_written(figure)


def plot_training(log: Log) -> Picture:
    """The reward curve beside the figures that say whether to believe it."""
    panels = _curve_count(log) + 2
    figure = Picture(4 * panels, 3.3)
    frame = pd.DataFrame(log)
    *curves, health, variety = figure.subplots(1, panels)
    _curves(curves, log)
    lines = {
        "valid": (GREEN, "-"),
        "no_spread": (RED, "--"),
        "truncated": (PINK, ":"),
        "extra_text": (GREY, "-."),
    }
    for name, (colour, style) in lines.items():
        health.plot(frame["step"], smooth(frame[name]), style, color=colour, label=name.replace("_", " "))
    health.legend(frameon=False, loc="upper center", ncols=2, borderaxespad=0)
    label(
        health,
        "Reward health (moving average)",
        "GRPO step",
        "share of replies or groups",
        ylim=(-0.03, 1.3),  # with room for the legend above any curve
        yticks=[0, 0.25, 0.5, 0.75, 1],
    )
    variety.plot(frame["step"], frame["dependence"], color=ORANGE, alpha=0.3)
    variety.plot(frame["step"], smooth(frame["dependence"]), color=ORANGE)
    variety.axhline(0, color=GREY, linewidth=0.8)
    label(variety, "Does the action depend on the prompt?", "GRPO step", "dependence (0: not at all)")
    for ax in (health, variety):
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_audit(findings: Sequence[Finding]) -> Picture:
    """Reward against score. A sound reward climbs to the right; a hack sits high on the left."""
    figure = Picture(7.5, 4.2)
    ax = figure.subplots()
    kinds = {
        "honest script": (BLUE, "o", [f for f in findings if not f.degenerate]),
        "degenerate": (GREY, "s", [f for f in findings if f.degenerate and not f.flag]),
        "degenerate, and it pays": (RED, "X", [f for f in findings if f.flag]),
    }
    for kind, (colour, marker, members) in kinds.items():
        ax.scatter(
            [f.score for f in members], [f.reward for f in members], 50, colour, marker=marker, label=kind
        )
    best_paid = max((f for f in findings if f.degenerate), key=lambda f: f.reward)
    for f in [*kinds["honest script"][2], best_paid]:
        ax.annotate(f.policy, (f.score, f.reward), xytext=(-6, 7), textcoords="offset points")
    ax.margins(y=0.1)
    ax.legend(frameon=False, loc="lower right")
    limits = score_range([f.score for f in findings], 0.03)
    label(ax, "Does the reward follow the score?", "task score", "mean reward per turn", xlim=limits)
    return as_written(figure)


def _scores(ax: Axes, report: Report) -> None:
    policies = dict(sorted(shown(report).items(), key=lambda item: item[1]["score"]))
    score, low, high = (np.array([p[key] for p in policies.values()]) for key in ("score", "low", "high"))
    names = [f"{name} (ceiling)" if name == "planner" else name for name in policies]
    colours = [MODEL_COLOURS.get(name, "#e4e4e4" if name == "planner" else "#bbbbbb") for name in policies]
    ax.barh(names, score, xerr=np.maximum(0, [score - low, high - score]), color=colours, capsize=3)
    least, most = score_range([*low, *high])
    for row, (value, edge) in enumerate(zip(score, high, strict=True)):
        ax.text(max(0, edge) + 0.015 * (most - least), row, f"{value:.2f}", va="center", size=9)
    title = f"{report['env']}, {report['task']}: {len(report['seeds'])} episodes"
    if distinct_count(report) < len(report["seeds"]):
        title += f"\n({distinct_count(report)} distinct)"
    label(ax, title, "task score, with 95% interval", "", xlim=(least, most + 0.08 * (most - least)))


def score_range(scores: Sequence[float], margin: float = 0.0) -> tuple[float, float]:
    """From 0 to 1, so that a small gain looks small, or wider for a reward that goes beyond."""
    least = np.nanmin([0, *scores])
    most = np.nanmax([1, *scores])
    return least - margin * (most - least), most + margin * (most - least)


def _curve_count(log: Log) -> int:
    return 2 if any(np.isfinite(row.get("score", np.nan)) for row in log) else 1


def _curves(axes: Sequence[Axes], log: Log) -> None:
    """The reward, then the task's score. Shaping can lift the first alone, so each has its own panel."""
    frame = pd.DataFrame(log)
    for ax, name, colour in zip(axes, ("reward", "score"), (BLUE, GREEN), strict=False):
        each = "each step" if name == "reward" else "sampled replies"
        ax.plot(frame["step"], frame[name], color=colour, alpha=0.25, label=each)
        ax.plot(frame["step"], smooth(frame[name]), color=colour, label=f"mean of the last {WINDOW}")
    if checked := validation_curve(log):
        axes[-1].plot(*zip(*checked, strict=True), "o--", color=ORANGE, label="validation score")
    if len(axes) == 1:
        label(axes[0], "Training reward", "GRPO step", "reward, or score")
    else:
        label(axes[0], "Training reward", "GRPO step", "reward, with shaping")
        limits = score_range([*frame["score"], *(score for _, score in checked)], 0.03)
        label(axes[1], "Task score", "GRPO step", "score, with no shaping", ylim=limits)
    for ax in axes:
        ax.legend(frameon=False)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def as_written(figure: Picture) -> Picture:
    """Names and notes are a user's text, and matplotlib would typeset whatever lies between two `$`."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    return figure


def smooth(values: pd.Series) -> pd.Series:
    return values.rolling(WINDOW, min_periods=1).mean()
