"""Before any training: do different replies to one prompt earn different rewards, and is any ever right?"""

import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.policies import can_sample
from grpo_course.core.replies import Reply, reply_text
from grpo_course.core.rewards import WORDINESS, Judgement, Reward
from grpo_course.core.splits import SPLITS
from grpo_course.settings.profiles import Profile
from grpo_course.training.continuations import blind_reply
from grpo_course.training.rollouts import roll_out

if TYPE_CHECKING:
    from grpo_course.core.agent import Agent

SECONDS = 40.0  # after which nothing more is sampled
GROUP = 8  # replies to a prompt
TOGETHER = 4  # groups of free text in one batch, which costs little more than one does
MOST_GROUPS = 1000  # to try
DRY_GROUPS = 8  # of free text in a dry run that only warns, as its random model may never be right
ENOUGH = 2  # groups with a spread
MODEL_EVERY = 50  # under a constraint, one group in this many is the model's, and the rest are random

Group = tuple[list[Judgement], Sequence[Reply]]


@dataclass
class Signal:
    """What the groups showed. `cure` is empty if there is something to learn from."""

    by_model: bool
    groups: int = 0
    with_spread: int = 0
    judgements: list[Judgement] = field(default_factory=list)
    example: str = ""
    cure: str = ""

    def __str__(self) -> str:
        seen = f"in {self.with_spread} of {self.groups} groups, different replies earned different rewards"
        scores = [j.score or 0.0 for j in self.judgements]
        # With no weight on the score, no valid reply is played out, and so none has a score to tell of.
        if not any(j.step.valid and j.score is None for j in self.judgements):
            whose = "the model's" if self.by_model else "sampled"
            seen += (
                f"; {sum(score > 0 for score in scores)} of {len(scores)} of {whose} replies scored above 0"
            )
        return f"{seen}. {self.cure}" if self.cure else seen


def check_signal(env: Env, profile: Profile, reward: Reward, agent: "Agent | None" = None) -> Signal:
    """Judge groups on train seeds until some show a spread, in more than their format.

    With no agent, the replies are sampled actions and the teacher's. Under a constraint, random legal replies
    count too, as exploration will make the model try them.
    """
    signal = Signal(agent is not None)
    rng = random.Random("signal")
    started = time.perf_counter()
    env = Episode.start(env, 0).env  # its schema may need a state
    groups = _Groups(env, profile, reward, agent, rng)
    make_group = groups.of_episodes if env.live else groups.of_replies
    free_text = agent is not None and not agent.constraint(env)
    dry = free_text and profile.name == "dry" and profile.signal_check == "warn"
    while signal.with_spread < ENOUGH and signal.groups < (DRY_GROUPS if dry else MOST_GROUPS):
        seed = rng.choice(SPLITS["train"])
        by_model = free_text or (agent is not None and signal.groups % MODEL_EVERY == 0)
        judged, replies = make_group(seed, by_model)
        earned = [j.total - j.format - j.terms.get(WORDINESS, 0.0) for j in judged]
        signal.groups += 1
        signal.with_spread += max(earned) - min(earned) > 1e-9
        signal.judgements += judged
        signal.example = signal.example or replies[0].text
        if time.perf_counter() - started > SECONDS and not groups.ahead:
            break
    if not signal.with_spread:
        signal.cure = _cure(signal, env, profile)
    return signal


@dataclass(frozen=True)
class _Groups:
    """Makes groups of replies, and judges them."""

    env: Env
    profile: Profile
    reward: Reward
    agent: "Agent | None"
    rng: random.Random
    ahead: list[tuple[Episode, list[Reply]]] = field(default_factory=list)  # sampled, and not yet judged

    def of_replies(self, seed: int, by_model: bool) -> Group:
        """Replies to one state, drawn from anywhere in an episode."""
        if self.agent and self.profile.groups == "episodes" and not can_sample(self.env):
            # No blind reply can play free text on, so the model plays to the end, as it will in training.
            starts = [Episode.start(self.env, seed)] * GROUP
            played = roll_out(self.agent, starts, self.agent.training_temperature(self.env))
            judgements = [self.reward.judge_episode(one.episode, one.steps) for one in played]
            return judgements, [played[0].episode.turns[0].said]
        state, replies = self._sampled(seed, by_model)
        if self.profile.warm_steps and (teacher := self.env.scripts().get(self.profile.teacher)):
            replies[0] = Reply(reply_text(teacher(state.env.fork())))
        if self.profile.continuation != "script":
            luck = self.rng.getrandbits(32)
            state.continuation = lambda later: blind_reply(
                later.env, self.agent, random.Random(luck + len(later.turns))
            )
        distinct = list(dict.fromkeys(replies))
        judged = dict(zip(distinct, self.reward.judge_all([state] * len(distinct), distinct), strict=True))
        return [judged[reply] for reply in replies], replies

    def of_episodes(self, seed: int, by_model: bool) -> Group:
        """Two whole episodes, for a live environment, which can't try two replies from one state."""
        judged = []
        for _ in range(2):
            episode = Episode.start(self.env, seed)
            steps = []
            while not episode.done:
                steps.append(episode.step(self._replies(episode, by_model, 1)[0]))
            judged.append(self.reward.judge_episode(episode, steps))
        return judged, [episode.turns[0].said]

    def _sampled(self, seed: int, by_model: bool) -> tuple[Episode, list[Reply]]:
        if not self.agent or self.agent.constraint(self.env):
            state = self._state(seed)
            return state, self._replies(state, by_model, GROUP)
        if not self.ahead:
            states = [self._state(own) for own in (seed, *self.rng.sample(SPLITS["train"], TOGETHER - 1))]
            rows = [state for state in states for _ in range(GROUP)]
            replies = self.agent(rows, self.agent.training_temperature(self.env))
            self.ahead.extend((state, replies[GROUP * i :][:GROUP]) for i, state in enumerate(states))
        return self.ahead.pop(0)

    def _state(self, seed: int) -> Episode:
        episode = Episode.start(self.env, seed)
        said = list[Reply]()
        while not episode.done:
            said.append(blind_reply(episode.env, self.agent, self.rng))
            episode.step(said[-1])
        state = Episode.start(self.env, seed)
        for reply in said[: self.rng.randrange(len(said))]:
            if state.fork().step(reply).done:  # sooner than before, as it ignores its seed
                break
            state.step(reply)
        return state

    def _replies(self, state: Episode, by_model: bool, count: int) -> list[Reply]:
        if self.agent and by_model:
            return self.agent([state] * count, self.agent.training_temperature(self.env))
        return [blind_reply(state.env, self.agent, self.rng) for _ in range(count)]


def _cure(signal: Signal, env: Env, profile: Profile) -> str:
    steps = [judgement.step for judgement in signal.judgements]
    scores = {judgement.score or 0.0 for judgement in signal.judgements}
    if sum("truncated" in step.problems for step in steps) > len(steps) / 2:
        return (
            f"Most replies run out of their {profile.reply_budget(env)} tokens before they answer. "
            "Ask for the answer alone with --system, or raise --reply-tokens."
        )
    if not any(step.valid for step in steps):
        error = Counter(step.error for step in steps).most_common(1)[0][0]
        if env.reply_schema() is None:
            return f"No reply is valid ({error}). Show the format with --transcripts."
        if profile.decoding == "free":
            return f"No reply is valid ({error}). Use --set decoding=constrained, or --set warm_steps=45."
        return (
            f"The environment rejects replies that fit its schema ({error}). Narrow its `reply_schema` "
            "to the legal choices, or if it doesn't read JSON, use --set decoding=free."
        )
    if scores == {1.0}:
        return "Every reply already gets full marks. Check the scorer, or make the task harder."
    if scores == {0.0} and env.reply_schema() is None:
        return (
            f"The untrained model is never right; it says {signal.example[:60]!r}. Check that the scorer "
            "accepts a right answer. Then add easier prompts, take a larger --model, or show examples with "
            "--transcripts."
        )
    if scores == {0.0}:
        return (
            "Exploring never reaches a reward. Let some episodes start close to success, give part marks in "
            "`score`, or add a `teacher` script and --set warm_steps=45."
        )
    if profile.continuation == "script" and not env.continuation:
        return "The reward is the same for every reply. If it comes later, use --set continuation=recalled."
    return "The reward is the same for every reply. Make `score`, or the reward, depend on the action."
