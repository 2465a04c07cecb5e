"""Play an environment with a policy, and keep what happened.

An `Episode` is under way, and a `Trajectory` is finished. Many episodes are played in step with each other,
because a model answers a batch of prompts far faster than it answers them one by one.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import fmean
from typing import Any

from grpo_course.core.capabilities import Conversational, HearsReplies
from grpo_course.core.env import Env, Step
from grpo_course.core.forks import fork_env, validate_forks
from grpo_course.core.replies import Reply
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import blame, their_frames

MAX_TURNS = 10_000
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Turn:
    """One prompt, the reply to it, and what the environment made of that."""

    prompt: str
    reply: str
    reward: float
    parts: dict[str, float]
    action: dict[str, Any] | None
    problems: tuple[str, ...]
    error: str | None

    @property
    def valid(self) -> bool:
        return self.error is None

    @property
    def said(self) -> Reply:
        """The reply, to play again."""
        return Reply(self.reply, "truncated" in self.problems)


@dataclass(frozen=True)
class Trajectory:
    """A finished episode."""

    env: str
    task: str
    seed: int
    policy: str
    system: str
    score: float
    turns: tuple[Turn, ...]
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass
class Episode:
    """An episode under way: its own copy of the environment, the prompt now showing, and its past."""

    env: Env
    seed: int
    prompt: str
    done: bool = False
    turns: list[Turn] = field(default_factory=list)
    # Who plays on when a reward looks ahead from here. With None, the environment's own script does.
    continuation: "Callable[[Episode], Reply] | None" = field(default=None, repr=False, compare=False)

    @classmethod
    def start(cls, env: Env, seed: int) -> "Episode":
        """Each episode gets its own copy of the environment, so that many can run side by side."""
        episode = cls(env if env.live else fork_env(env), seed, "")
        episode.prompt = episode.call(episode.env.reset, seed)
        return episode

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """If a user's own code raises, say where, and how to get there again."""
        try:
            return method(*arguments)
        except Exception as failure:
            if isinstance(failure, CourseError) or not their_frames(failure):
                raise
            said = (
                f", on the reply {arguments[0][:80]!r}" if arguments and isinstance(arguments[0], str) else ""
            )
            where = f"at turn {len(self.turns) + 1} of seed {self.seed}{said}"
            raise blame(failure, self.env.name, where) from failure

    def fork(self) -> "Episode":
        """A copy to try a reply on. Looking ahead must never change the real episode."""
        return replace(self, env=fork_env(self.env), turns=list(self.turns))

    def messages(self) -> Messages:
        if isinstance(self.env, Conversational):
            return self.env.conversation()
        return chat(self.env.system_prompt, self.prompt)

    def score(self) -> float:
        """The environment's score. If it has none, the mean step reward, with 0 for an invalid reply."""
        score = self.call(self.env.score)
        if score is None:
            return fmean([self.env.scaled(t.reward) if t.valid else 0.0 for t in self.turns] or [0.0])
        if not (
            _is_number(score) and (0 <= score <= 1 if self.env.score_is_a_share else math.isfinite(score))
        ):
            raise CourseError(f"{self.env.name} gave a score of {score}, outside its range of 0 to 1.")
        return float(score)

    def step(self, reply: Reply) -> Step:
        """Play a reply. One that was cut off is invalid, whatever it had said by then."""
        if len(self.turns) == MAX_TURNS:
            raise CourseError(
                f"{self.env.name} has not ended after {MAX_TURNS:,} turns: does it ever set done?"
            )
        hears = isinstance(self.env, HearsReplies)
        if isinstance(self.env, HearsReplies):
            step = self.call(self.env.hear, reply)
        else:  # a cut-off reply might parse by luck, and playing it would pay the model for never stopping
            step = self.call(self.env.step, "" if reply.truncated else reply.text)
        numbers = {type(step.reward), *map(type, step.parts.values())} if type(step) is Step else None
        if numbers is None or numbers - {float, int} or type(step.done) is not bool:
            step = self._plain(step, reply)
        if reply.truncated and not hears:
            step = replace(step, action=None, problems=("truncated",), error="the reply ran out of tokens")
        if step.error is not None:  # `Step.of` pays 0, which may be outside the range, or the best in it
            low, high = self.env.reward_range
            if math.isfinite(low) and not low <= step.reward < high:
                step = replace(step, reward=float(low))
        self.turns.append(
            Turn(
                self.prompt, reply.text, step.reward, dict(step.parts), step.action, step.problems, step.error
            )
        )
        self.prompt = step.prompt
        self.done = step.done
        return step

    def _plain(self, step: Any, reply: Reply) -> Step:
        """With NumPy's numbers and booleans as Python's."""
        where = f"at turn {len(self.turns) + 1} of seed {self.seed}, on the reply {reply.text[:80]!r}"
        if not isinstance(step, Step):
            raise CourseError(f"`step` must return a grpo_course.Step, and gave {step!r} {where}.")
        if not _is_number(step.reward):
            raise CourseError(
                f"{self.env.name} gave a reward of {step.reward!r} {where}. It must be a number."
            )
        parts = {name: float(part) if _is_number(part) else part for name, part in step.parts.items()}
        return replace(step, reward=float(step.reward), done=bool(step.done), parts=parts)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (getattr(value, "shape", None) == () and isinstance(value.item(), Real))


# A policy answers many episodes at once, with one reply each.
Policy = Callable[[Sequence[Episode]], list[Reply]]


def chat(system: str, prompt: str, history: Sequence[Turn] = ()) -> Messages:
    """The messages that a model sees: the same in the warm start, in GRPO and in evaluation."""
    opening = [{"role": "system", "content": system}] if system else []
    for turn in history:
        opening += [{"role": "user", "content": turn.prompt}, {"role": "assistant", "content": turn.reply}]
    return [*opening, {"role": "user", "content": prompt}]


def advance(episodes: Sequence[Episode], policy: Policy) -> None:
    """Play one turn of each episode."""
    episodes[0].env.map(Episode.step, episodes, policy(episodes))


def collect(env: Env, policy: Policy, seeds: Iterable[int], name: str = "policy") -> list[Trajectory]:
    """Play one whole episode per seed. `env` itself is left as it was, unless it is live."""
    seeds = list(seeds)
    if len(seeds) > 1:
        validate_forks(env)
    if env.live:
        return [finish([Episode.start(env, seed)], policy, name)[0] for seed in seeds]
    return finish([Episode.start(env, seed) for seed in seeds], policy, name)


def finish(episodes: Sequence[Episode], policy: Policy, name: str = "policy") -> list[Trajectory]:
    """Play some episodes to their ends."""
    while running := [episode for episode in episodes if not episode.done]:
        advance(running, policy)
    return [
        Trajectory(
            e.env.name,
            e.env.task,
            e.seed,
            name,
            e.env.system_prompt,
            e.score(),
            tuple(e.turns),
            e.call(e.env.metrics),
        )
        for e in episodes
    ]
