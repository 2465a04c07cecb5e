"""Five broken GRPO runs on the toy task, for lesson 16. Reading this file gives the diagnoses away."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import pandas as pd

from grpo_course.exercises import toy
from grpo_course.support.errors import CourseError
from grpo_course.support.figures import BLUE, GREY, Picture, label

CURVES = ["reward", "frac_reward_zero_std", "entropy", "completions/clipped_ratio"]


def is_the_answer(completions: list[str], answer: list[Any], **_: Any) -> list[float]:
    return [float(reply.split()[-1:] == [right]) for reply, right in zip(completions, answer, strict=True)]


def none_is_larger(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    rewards = []
    for prompt, reply in zip(prompts, completions, strict=True):
        said = [word for word in reply.split() if word.isdigit()]
        rewards.append(float(bool(said) and all(said[-1] >= digit for digit in prompt.split()[:-1])))
    return rewards


def tidy_rows(split: str) -> list[toy.Row]:
    digits = [map(int, row["prompt"].split()[:-1]) for row in toy.rows(split)]
    return [toy.row_of(sorted(own, reverse=True)) for own in digits]


@dataclass(frozen=True)
class Case:
    reward: Callable[..., list[float]] = toy.last_number
    rows: Callable[[str], list[toy.Row]] = toy.rows
    options: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in (toy.OPTIONS | self.options).items())
        sources = inspect.getsource(self.reward), inspect.getsource(self.rows)
        return "\n".join([*sources, f"GRPOConfig({options})"])


CASES = {
    "healthy": Case(),
    "A": Case(reward=none_is_larger),
    "B": Case(reward=is_the_answer),
    "C": Case(rows=tidy_rows),
    "D": Case(options={"learning_rate": 2e-2}),
    "E": Case(options={"max_completion_length": 3}),
}


@dataclass(frozen=True)
class Patient:
    case: Case
    run: toy.Trained

    def curves(self, beside: "Patient | None" = None) -> Picture:
        figure = Picture(11, 2.6)
        for ax, name in zip(figure.subplots(1, len(CURVES)), CURVES, strict=True):
            if beside:
                ax.plot(beside.run.log[name], color=GREY, label="healthy")
            ax.plot(self.run.log[name], color=BLUE, label="this run")
            label(ax, name, "step", "", ylim=(-0.03, 1.03))
        if beside:
            figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
        return figure

    def replies(self, count: int = 5) -> pd.DataFrame:
        """Greedy replies to the run's own held-out rows."""
        asked = self.case.rows("test")[:count]
        return pd.DataFrame(asked).assign(reply=toy.replies(self.run.model, asked))

    def __repr__(self) -> str:
        own = fmean(toy.scores(self.run.model, self.case.rows("test")))
        return (
            f"Reward over the last 5 steps: {self.run.log.reward.tail(5).mean():.2f}. "
            f"Right on its own held-out rows: {own:.0%}. Right in use: {self.run.accuracy:.0%}."
        )


def admit(name: str, **changes: Any) -> Patient:
    """Train a case. `changes` may give another `reward`, other `rows`, or any option of `GRPOConfig`."""
    if name not in CASES:
        raise CourseError(f"There is no case {name!r}. Choose from: {', '.join(CASES)}.")
    given = CASES[name]
    reward = changes.pop("reward", given.reward)
    rows = changes.pop("rows", given.rows)
    case = Case(reward, rows, given.options | changes)
    return Patient(case, toy.train(reward, rows("train"), **case.options))
