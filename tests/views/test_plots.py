import io
from pathlib import Path

import numpy as np
import pytest
from grpo_course import load_log, load_report, plot_audit, plot_report, plot_training
from grpo_course.checks.audit import Finding
from grpo_course.core.evaluation import make_report
from matplotlib.text import Text
from reports import log_of, plays, report_of

BUILDING = Path(__file__).parents[2] / "assets/runs/building"
NOT_A_FORMULA = r"from $5 \nonsense_ to $6"  # matplotlib raises if it tries to typeset this


def drawn_text(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return " ".join(text.get_text() for text in figure.findobj(Text))


def test_a_users_text_is_drawn_as_written():
    played = {name: plays(0.5, task=NOT_A_FORMULA) for name in ("a", NOT_A_FORMULA, "trained")}
    assert drawn_text(plot_report(make_report(played) | {"note": NOT_A_FORMULA})).count(NOT_A_FORMULA) >= 3
    finding = Finding(policy=NOT_A_FORMULA, reward=0.5, score=0.5, valid_rate=1, degenerate=True, flag=None)
    assert NOT_A_FORMULA in drawn_text(plot_audit([finding]))


def test_the_score_has_its_own_panel_and_validation_starts_at_step_0():
    log = log_of(np.linspace(0, 1, 10), [0.3] * 10)
    log[0]["start_score"], log[-1]["validation_score"] = 0.2, 0.4
    for figure in (plot_training(log), plot_report(report_of(trained=0.5), log)):
        panels = {ax.get_title(): ax for ax in figure.axes}
        sampled, _, validation = panels["Task score"].lines
        assert list(sampled.get_ydata()) == [0.3] * 10 and len(panels["Training reward"].lines) == 2
        assert validation.get_xydata().tolist() == [[0, 0.2], [10, 0.4]]


@pytest.mark.parametrize("with_report", [False, True])
def test_a_released_log_has_one_curve_panel(with_report):
    log = load_log(BUILDING)
    text = drawn_text(plot_report(load_report(BUILDING), log) if with_report else plot_training(log))
    assert "validation score" in text and "Task score" not in text


def test_the_figure_says_who_was_constrained_and_hides_a_warm_start_that_never_was():
    base = plays(0.1)
    text = drawn_text(
        plot_report(report_of(base=base, warm_start=base, trained=0.8) | {"constrained": ["trained"]})
    )
    assert "constrained decoding for trained" in text and "warm_start" not in text
