"""The reward that GRPO trains on. It is a sum:

    format * (0 for a clean reply, less for a flawed one)
    + step * the environment's reward for the reply
    + final * the score that the episode ends with
    + each further `Term`

Only the score is what we want. The rest is shaping: it can speed learning up, and it can be gamed. So
training logs the score apart from the reward, and the test uses the score alone.

To add a term, write a function of the episode as it was before the reply, and of the reply:

    import dataclasses
    import grpo_course as course

    def brevity(episode, reply):
        return -len(reply.text) / 100

    profile = course.get_profile(steps=2)
    reward = dataclasses.replace(profile.reward(), terms=[course.Term(brevity, weight=0.1)])
    log = course.train(course.load_agent(profile), course.make_env("building"), reward)
    print(log[-1]["term_brevity"])  # its mean, after weighting

For a whole run, name it in the profile's `rewards`, or with `--reward file.py:brevity=0.1`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from grpo_course.core.abstentions import ABSTAINED
from grpo_course.core.capabilities import Conversational
from grpo_course.core.env import Env, Step
from grpo_course.core.episodes import MAX_TURNS, Episode, Turn
from grpo_course.core.replies import Reply, reply_text
from grpo_course.support.errors import CourseError
from grpo_course.support.trl_rewards import TrlReward, is_trl_form, name_of
from grpo_course.support.user_code import blame

# Anything that can be trained on or audited: it judges a reply from a state, and leaves that state alone.
RewardFunction = Callable[[Episode, Reply], float]
UNSCORED = "unscored"  # a step's part: every reward function returned None
WORDINESS = "wordiness"  # a penalty that, like the format, says nothing of whether the answer was right


@dataclass(frozen=True)
class Term:
    """A reward function of your own, with its weight. It is paid to valid replies, and logged by its name.

    A `batched` one takes a list of episodes and a list of replies, and returns a list. So does one in
    TRL's form, `f(prompts, completions, **columns)`, which is known by those names.
    """

    function: Callable[..., Any]
    weight: float = 1.0
    batched: bool = False

    def __post_init__(self) -> None:
        if not math.isfinite(self.weight):
            raise CourseError(f"The weight of {self.name} must be finite, not {self.weight}.")

    @property
    def name(self) -> str:
        return name_of(self.function)

    @cached_property
    def trl(self) -> TrlReward | None:
        return TrlReward(self.function) if is_trl_form(self.function) and not self.batched else None

    def values(self, episodes: Sequence[Episode], replies: Sequence[Reply]) -> list[float]:
        if self.trl:
            rows = [e.env.dataset_row() if isinstance(e.env, Conversational) else {} for e in episodes]
            prompts = [episode.messages() for episode in episodes]
            said = [[{"role": "assistant", "content": reply.text}] for reply in replies]
            paid = self.trl(prompts, said, [reply.tokens for reply in replies], rows)
            weighted = [None if value is None else self.weight * value for value in paid]
            # None adds nothing, unless that would rank it above a reply with a negative value.
            minimum = min([0.0, *(value for value in weighted if value is not None)])
            return [minimum if value is None else value for value in weighted]
        # An environment that can't be forked is shown as it is.
        forks = [episode if episode.env.live else episode.fork() for episode in episodes]
        values = list(self._call(forks, replies) if self.batched else map(self._call, forks, replies))
        for value in values:
            if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
                raise CourseError(f"The reward function {self.name} returned {value!r}, not a finite number.")
        return [self.weight * float(value) for value in values]

    def _call(self, episode: Any, reply: Any) -> Any:
        where = "on a batch of replies"
        if not self.batched:
            where = (
                f"at turn {len(episode.turns) + 1} of seed {episode.seed}, on the reply {reply.text[:80]!r}"
            )
        try:
            return self.function(episode, reply)
        except Exception as failure:  # a user's code can raise anything
            who = f"The reward function {self.name}"
            raise blame(failure, who, where, self.function, "(episode, reply)") from failure


@dataclass(frozen=True)
class Judgement:
    """A reply's weighted reward in its terms, the step that it made on a fork, and the score it led to."""

    format: float
    environment: float
    step: Step
    terms: Mapping[str, float] = field(default_factory=dict)
    score: float | None = None

    @property
    def total(self) -> float:
        return self.format + self.environment + sum(self.terms.values())


@dataclass(frozen=True)
class Reward:
    """Weights for three terms. With `format >= step + final`, no flawed reply beats a clean one.

    That promise doesn't cover further `terms`, so audit a reward that has any.
    The defaults are the warm_start recipe's. The direct recipe's `profile.reward()` has step 0 and final 1.
    """

    format: float = 1.0
    step: float = 0.75
    final: float = 0.25
    terms: Sequence[Term] = field(default=(), repr=False)
    cut_off: float = field(default=2.0, repr=False)  # the format penalty of a reply that ran out of tokens

    def __post_init__(self) -> None:
        if not all(math.isfinite(weight) and weight >= 0 for weight in (self.format, self.step, self.final)):
            raise CourseError(f"Reward weights must be finite and not negative: {self}.")
        if self.format < self.step + self.final - 1e-9:
            raise CourseError(
                f"format must be at least step + final, or a malformed reply could win: {self}."
            )
        if len({term.name for term in self.terms}) < len(self.terms):
            raise CourseError("Each term is logged by its function's name, so the names must differ.")

    def __call__(self, episode: Episode, reply: Reply) -> float:
        return self.judge(episode, reply).total

    def judge(self, episode: Episode, reply: Reply) -> Judgement:
        """Play `reply` on a fork of exactly the state that its prompt showed."""
        judged = self._play(episode, reply)
        return replace(judged, terms=self._terms([episode], [reply], [judged.step])[0])

    def judge_all(self, episodes: Sequence[Episode], replies: Sequence[Reply]) -> list[Judgement]:
        """The same for many pairs: on a server side by side, and by a reward model in one batch."""
        if self._has_own_judge or not any(term.batched or term.trl for term in self.terms):
            return episodes[0].env.map(self.judge, episodes, replies)
        judged = episodes[0].env.map(self._play, episodes, replies)
        paid = self._terms(episodes, replies, [judgement.step for judgement in judged])
        return [replace(judgement, terms=terms) for judgement, terms in zip(judged, paid, strict=True)]

    def judge_episode(self, episode: Episode, steps: Sequence[Step]) -> Judgement:
        """A finished episode. Means, not sums, so that neither stalling nor quitting pays by itself."""
        replies = [turn.said for turn in episode.turns]
        states = [episode] * len(steps)
        if self._has_own_judge:
            return replace(mean_of(self._judge_each_turn(episode, replies)), step=steps[-1])
        if self.terms and episode.env.live:  # its past states are gone, so each is shown only their prompts
            turns = episode.turns
            states = [
                Episode(episode.env, episode.seed, t.prompt, False, turns[:n]) for n, t in enumerate(turns)
            ]
        elif self.terms:  # each is shown the state that the reply was given in
            states = _states_of(episode, replies)
        paid = self._terms(states, replies, steps)
        score = episode.score()
        terms = {name: fmean(turn[name] for turn in paid) for name in paid[0]}
        if episode.env.penalises_once:
            terms |= {name: sum(turn[name] for turn in paid) for name in episode.env.penalties}
        earned = self._earned(episode.env, steps, score)
        return Judgement(fmean(map(self._format, steps)), earned, steps[-1], terms, score)

    @property
    def _has_own_judge(self) -> bool:
        """A subclass's `judge` has the last word, so no short cut may go round it."""
        return type(self).judge is not Reward.judge

    def _judge_each_turn(self, episode: Episode, replies: Sequence[Reply]) -> list[Judgement]:
        if episode.env.live:
            raise CourseError(
                f"{type(self).__name__}.judge needs forks, and {episode.env.name} has none. "
                "Override judge_episode too, or use a Term."
            )
        states = _states_of(episode, replies)
        for state in states:  # what follows each reply is what really did
            state.continuation = lambda later: replies[len(later.turns)]
        return self.judge_all(states, replies)

    def _play(self, episode: Episode, reply: Reply) -> Judgement:
        """A reply may pay off only later, so the fork is played on: to its end, if the score counts."""
        fork = episode.fork()
        now = len(episode.turns)
        step = fork.step(reply)
        scored = bool(self.final or self.terms)
        if not (step.valid or self.terms):
            return Judgement(self._format(step), 0.0, step)
        _play_on(fork, MAX_TURNS if scored else fork.env.horizon)
        score = fork.score() if scored else None
        turns = fork.turns[now : now + 1 + fork.env.horizon]
        earned = self._earned(fork.env, turns, score or 0.0) if step.valid else 0.0
        return Judgement(self._format(step), earned, step, score=score)

    def _format(self, step: Step) -> float:
        return self.format * (-self.cut_off if "truncated" in step.problems else format_reward(step))

    def _earned(self, env: Env, turns: Sequence[Turn | Step], score: float) -> float:
        """The turns' mean step reward, scaled to 0..1, blended with the score."""
        return self.step * fmean(env.scaled(t.reward) if t.valid else 0.0 for t in turns) + self.final * score

    def _terms(
        self, episodes: Sequence[Episode], replies: Sequence[Reply], steps: Sequence[Step]
    ) -> list[dict[str, float]]:
        """The environment's penalties, and this reward's own terms, for each reply."""
        unpaid = dict.fromkeys((term.name for term in self.terms), 0.0)
        paid = [
            unpaid | {name: step.parts.get(name, 0.0) for name in episode.env.penalties}
            for episode, step in zip(episodes, steps, strict=True)
        ]
        # An invalid reply is paid no term, or nonsense that pleased one could beat a real action.
        if valid := [i for i, step in enumerate(steps) if step.valid]:
            for term in self.terms:
                values = term.values([episodes[i] for i in valid], [replies[i] for i in valid])
                for i, value in zip(valid, values, strict=True):
                    paid[i][term.name] = value
        return paid


def without_unscored(group: Sequence[Judgement]) -> list[Judgement]:
    """Cap the reward of each reply that is invalid or whose score was None at the lowest in `group`.

    Such a reply counts as 0, which would outrank a negative score. Other functions' terms still count.
    """
    scored = [j for j in group if j.step.valid and ABSTAINED not in j.step.parts]

    def cap_reward(judgement: Judgement) -> Judgement:
        # A subclass of `Reward` may give an invalid reply a reward of its own, which is kept.
        has_own_reward = judgement.step.valid or judgement.environment != 0
        if not scored or (has_own_reward and ABSTAINED not in judgement.step.parts):
            return judgement
        limits = [judgement.environment, *(j.environment for j in scored)]
        if judgement.step.parts.get(UNSCORED) and not any(judgement.terms.values()):
            limits += [j.total - judgement.format for j in scored]
        return replace(judgement, environment=min(limits))

    return list(map(cap_reward, group))


def mean_of(judgements: Sequence[Judgement]) -> Judgement:
    if len(judgements) == 1:
        return judgements[0]
    scores = [j.score for j in judgements if j.score is not None]
    return replace(
        judgements[0],
        format=fmean(j.format for j in judgements),
        environment=fmean(j.environment for j in judgements),
        terms={name: fmean(j.terms[name] for j in judgements) for name in judgements[0].terms},
        score=fmean(scores) if scores else None,
    )


def _states_of(episode: Episode, replies: Sequence[Reply]) -> list[Episode]:
    """The state that each reply was given in, found by playing the episode again."""
    states = [Episode.start(episode.env, episode.seed)]
    for reply in replies[:-1]:
        states.append(states[-1].fork())
        states[-1].step(reply)
    return states


def format_reward(step: Step) -> float:
    """0 for one clean object, -1 for a playable one with something extra, -2 for an invalid reply."""
    return -2.0 if not step.valid else -1.0 if step.problems else 0.0


def _play_on(episode: Episode, turns: int) -> None:
    """Let the continuation, if there is one, take up to this many turns."""
    play = episode.continuation
    if not play and episode.env.continuation:
        script = episode.env.scripts()[episode.env.continuation]

        def play(episode: Episode) -> Reply:
            return Reply(reply_text(script(episode.env)))

    for _ in range(turns):
        if episode.done or not play:
            break
        episode.step(play(episode))
