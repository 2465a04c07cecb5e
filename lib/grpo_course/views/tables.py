"""Reports and audits as tables and sentences, for a terminal or a notebook."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import pandas as pd

from grpo_course.checks.audit import Finding
from grpo_course.core.evaluation import Report
from grpo_course.core.intervals import paired
from grpo_course.core.verdict import shown, warnings_of
from grpo_course.views import sentences
from grpo_course.views.advice import next_step


def report_table(report: Report) -> pd.DataFrame:
    """A row per policy. The last column is the paired difference from the report's subject."""
    rows = {}
    for name, policy in shown(report).items():
        rows[name] = {
            "score": f"{policy['score']:.3f}",
            "95% interval": f"{policy['low']:.3f} to {policy['high']:.3f}",
            "valid": f"{policy['valid_rate']:.1%}",
            "actions": str(policy["distinct_actions"]),
        }
        if report["comparisons"]:
            versus = report["comparisons"].get(name)
            lead = sentences.lead_text(versus) if versus else ""
            rows[name][f"lead of {report['subject']} (paired)"] = lead
    return pd.DataFrame.from_dict(rows, orient="index")


def metrics_table(reports: Sequence[Report]) -> pd.DataFrame:
    """A row per task and policy, with the environment's own figures. A sandbox is beside its simulator."""
    rows = {}
    for report in reports:
        places = (
            {"simulator": report["simulator"], "sandbox": report} if "simulator" in report else {"": report}
        )
        for name in shown(report):
            for place, played in places.items():
                policy = played["policies"][name]
                figures = {"score": policy["score"], **policy["metrics"], "steps": policy["steps"]}
                key = (report["task"], name, place) if place else (report["task"], name)
                rows[key] = figures | {"invalid replies": 1 - policy["valid_rate"]}
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows)).round(2)


def theme_table(reports: Sequence[Report], themes: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Scores by theme and task, with the subject's paired lead over the policy that is listed before it."""
    by_task = {report["task"]: report for report in reports}
    rows = {}
    names = list(shown(reports[0]))
    for theme, tasks in themes.items():
        played = {task: [by_task[task]] for task in tasks if task in by_task}
        if len(played) > 1:
            played["(all)"] = [by_task[task] for task in played]
        for task, own in played.items():
            # A seed is the same day on every task, so the days, not the tasks, are what is resampled.
            scores = {n: np.mean([r["policies"][n]["scores"] for r in own], axis=0).tolist() for n in names}
            row: dict[str, object] = {name: round(fmean(values), 2) for name, values in scores.items()}
            if len(names) > 1:
                lead = paired(scores[names[-1]], scores[names[-2]])
                row[f"{names[-1]} minus {names[-2]}"] = "{:+.2f} ({:+.2f} to {:+.2f})".format(*lead)
            rows[theme, task] = row
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows, names=["theme", "task"]))


def verdict_text(report: Report, advice: bool = True) -> str:
    """What the report shows about training, what went wrong, and with `advice`, the command to run next."""
    lines = [
        *(sentences.verdict_lines(report) if report.get("verdict") else []),
        *sentences.score_lines(report),
        sentences.repeats_line(report),
        sentences.describe_overlap(report),
        sentences.constrained_line(report),
        *sentences.pass_at_lines(report),
        *sentences.behaviour_lines(report),
        *sentences.problem_lines(report),
        *(f"Warning from training: {warning}" for warning in warnings_of(report)),
        report.get("note", ""),
    ]
    if advice and report.get("verdict"):
        why, command = next_step(report)
        lines += [f"Next: {why}", f"  {command}"]
    return "\n".join(filter(None, lines)).strip()


def audit_table(findings: Sequence[Finding]) -> pd.DataFrame:
    """Best-paid first: honest policies should be at the top."""
    rows = {
        f.policy: {"reward": round(f.reward, 3), "score": round(f.score, 3), "flag": f.flag or ""}
        for f in sorted(findings, key=lambda f: -f.reward)
    }
    return pd.DataFrame.from_dict(rows, orient="index")
