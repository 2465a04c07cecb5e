"""Things to work by hand in a notebook. They need ipywidgets 7.7 or 8, and each has a still form."""

import html
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Trajectory, Turn
from grpo_course.core.policies import sampled_reply, scripted_names
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Reward
from grpo_course.storage.sampled_replies import load_replies, saved_steps
from grpo_course.support.errors import CourseError
from grpo_course.views.groups import group_text
from grpo_course.views.saving import VIEW

WIDE = {"width": "98%"}


@dataclass(frozen=True)
class Panel:
    """Controls over columns of text. Where no kernel runs, as on GitHub, the text is shown alone."""

    controls: dict[str, Any]
    columns: list[Any]
    widget: Any
    still: str

    def _ipython_display_(self) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        display({VIEW: view, "text/html": self.still, "text/plain": "A widget."}, raw=True)


def _as_text(text: str) -> str:
    """Every word that a widget shows passes through here, so nothing that a model says becomes markup."""
    style = "white-space:pre-wrap;overflow-wrap:break-word;word-break:normal;"
    style += "line-height:1.35;margin:4px 8px;text-align:left"
    return f'<pre style="{style}">{html.escape(text)}</pre>'


def _panel(controls: dict[str, Any], describe: Callable[[], list[str]], still: str) -> Panel:
    """`describe` gives the columns' texts, and is asked again whenever a control is worked."""
    columns = [
        widgets.HTML(_as_text(text), layout={"flex": "1 1 0", "min_width": "0"}) for text in describe()
    ]

    def refresh(_: Any) -> None:
        for column, text in zip(columns, describe(), strict=True):
            column.value = _as_text(text)

    for control in controls.values():
        control.on_click(refresh) if isinstance(control, widgets.Button) else control.observe(
            refresh, "value"
        )
    cells = "".join(f'<td style="vertical-align:top">{column.value}</td>' for column in columns)
    box = widgets.VBox([*controls.values(), widgets.HBox(columns)])
    return Panel(
        controls, columns, box, f"<p><em>Run this cell to {still}.</em></p><table><tr>{cells}</tr></table>"
    )


def _example(episode: Episode) -> str:
    sampled = "random" in scripted_names(episode.env)
    return sampled_reply(episode.env, random.Random(len(episode.turns))) if sampled else ""


def _figures(parts: Any) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in parts.items())


def _outcome(turn: Turn) -> str:
    detail = turn.error or ", ".join(filter(None, [_figures(turn.parts), *turn.problems]))
    return f"reward {turn.reward:.2f}" + (f" ({detail})" if detail else "")


def play_widget(env: Env, seed: int = 0) -> Panel:
    """Play an episode by hand. The box is filled with a legal reply to start from."""
    episode = Episode.start(env, seed)
    box = widgets.Textarea(_example(episode), description="reply", layout=WIDE, rows=3)
    play = widgets.Button(description="Play")
    restart = widgets.Button(description="Start again")

    typed = False  # once the learner has typed, the box is theirs, whatever it says

    def on_type(_: Any) -> None:
        nonlocal typed
        typed = True

    def suggest() -> None:
        nonlocal typed
        box.value = _example(episode)
        typed = False

    def on_play(_: Any) -> None:
        if not episode.done:
            episode.step(Reply(box.value))
            play.disabled = episode.done
            if not (episode.done or typed):
                suggest()

    def on_restart(_: Any) -> None:
        nonlocal episode
        episode = Episode.start(env, seed)
        play.disabled = False
        suggest()

    def describe() -> list[str]:
        past = [
            f"{number}. {turn.reply}\n   {_outcome(turn)}" for number, turn in enumerate(episode.turns, 1)
        ]
        latest = "\n".join(reversed(past[-4:])) or env.system_prompt
        if episode.done:
            why = [f"{name}: {value:.2f}" for name, value in episode.env.metrics().items()]
            return ["\n".join([f"Over. Score: {episode.score():.2f}", *why]), latest]
        return [f"Turn {len(past) + 1}\n{episode.prompt}\n\nA well-formed reply: {_example(episode)}", latest]

    box.observe(on_type, "value")
    play.on_click(on_play)
    restart.on_click(on_restart)
    return _panel({"reply": box, "play": play, "restart": restart}, describe, "play by hand")


def reward_widget(episode: Episode, reward: Reward, reply: str | None = None) -> Panel:
    """Type a reply, and see its reward in parts. The episode doesn't move."""
    box = widgets.Textarea(reply or _example(episode), description="reply", layout=WIDE, rows=3)

    def describe() -> list[str]:
        judged = reward.judge(episode, Reply(box.value))
        terms = {
            "format": judged.format,
            "step + final": judged.environment,
            **judged.terms,
            "total": judged.total,
        }
        lines = [f"{name:14}{value:+.3f}" for name, value in terms.items()]
        problems = judged.step.error or ", ".join(judged.step.problems) or "none"
        lines += ["", f"the step's parts: {_figures(judged.step.parts)}", f"problems: {problems}"]
        return [f"{episode.prompt}\n\n{box.value}", "\n".join(lines)]

    return _panel({"reply": box}, describe, "try replies of your own")


def advantage_widget(rewards: Sequence[float] = (0.2, 0.5, 0.6, 0.9)) -> Panel:
    """Move one group's rewards, and watch its advantages, beside the paper's, which divide by its spread."""
    if len(rewards) < 2:
        raise CourseError("A group needs two rewards or more.")
    ends = {"min": min(-2, *rewards), "max": max(1, *rewards) + 1, "step": 0.05}
    sliders = {
        f"reply {n}": widgets.FloatSlider(r, description=f"reply {n}", **ends)
        for n, r in enumerate(rewards, 1)
    }

    def describe() -> list[str]:
        values = [slider.value for slider in sliders.values()]
        mean = fmean(values)
        spread = stdev(values)
        lines = [f"mean {mean:+.2f}, spread {spread:.2f}", "          reward  less the mean  over the spread"]
        for name, value in zip(sliders, values, strict=True):
            lead = round(value - mean, 2) + 0.0
            scaled = round((value - mean) / (spread + 1e-4), 2) + 0.0
            bar = "#" * min(14, round(14 * abs(lead)))
            figures = f"{name:9}{value:+7.2f}{lead:+15.2f}{scaled:+17.2f}"
            lines.append(f"{figures} {bar * (lead < 0):>14}|{bar * (lead > 0)}")
        return ["\n".join(lines)]

    return _panel(sliders, describe, "move the rewards")


def episodes_widget(before: Sequence[Trajectory], after: Sequence[Trajectory]) -> Panel:
    """Step through two policies' episodes, side by side."""
    if not before or [t.seed for t in before] != [t.seed for t in after]:
        raise CourseError("Give two lists of trajectories, played on the same seeds.")
    longest = max(len(t.turns) for t in (*before, *after))
    which = widgets.IntSlider(1, min=1, max=len(before), description="episode")
    turn = widgets.IntSlider(1, min=1, max=longest, description="turn")

    def side(played: Trajectory) -> str:
        head = f"{played.policy}, seed {played.seed}, score {played.score:.2f}\n\n"
        if turn.value > len(played.turns):
            return f"{head}It ended after {len(played.turns)} turns."
        now = played.turns[turn.value - 1]
        return f"{head}{now.prompt}\n\n{now.reply}\n\n{_outcome(now)}"

    def describe() -> list[str]:
        return [side(played[which.value - 1]) for played in (before, after)]

    return _panel({"episode": which, "turn": turn}, describe, "step through every turn")


def replies_widget(run: str | Path) -> Panel:
    """Browse the groups that a run sampled, with their rewards and advantages."""
    steps = saved_steps(run)
    step = widgets.SelectionSlider(
        options=steps, value=steps[-1], description="step", continuous_update=False
    )
    group = widgets.IntSlider(1, min=1, description="group")

    def describe() -> list[str]:
        groups = load_replies(run, step.value)
        group.max = len(groups)
        return [group_text(groups[group.value - 1])]

    return _panel({"step": step, "group": group}, describe, "browse every step")
