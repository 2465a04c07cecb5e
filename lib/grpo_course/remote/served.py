"""Any environment as an OpenEnv one. Each connection gets an instance, and so an episode, of its own."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import ConfigDict, Field

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.loops import loops
from grpo_course.core.policies import can_sample, constant_plan
from grpo_course.core.replies import Reply
from grpo_course.remote.wire import DESCRIBED, PROTOCOL, PROTOCOL_KEY
from grpo_course.support.errors import CourseError
from grpo_course.support.json_text import plain

MOST_DRAWS = 1000


def _sendable(value: Any) -> Any:
    """With Python's own numbers in place of NumPy's, which OpenEnv can't write."""
    return json.loads(json.dumps(value, default=plain))


def _as_range(seeds: Sequence[int]) -> Any:
    """A range goes by its ends, as a million seeds would not fit in a message."""
    return {"range": [seeds.start, seeds.stop, seeds.step]} if isinstance(seeds, range) else list(seeds)


class Move(Action):
    """Either a reply, which takes a turn, or a question, which leaves the episode as it is."""

    model_config = ConfigDict(json_schema_extra={PROTOCOL_KEY: PROTOCOL})
    reply: str = Field("", description="The text that a policy said.")
    ask: str | None = Field(None, description="A question instead, such as `preview` or `about`.")
    arguments: dict[str, Any] = Field(default_factory=dict, description="The question's arguments.")


class Sight(Observation):
    prompt: str = ""
    system: str = Field("", description="The system prompt. Only a reset gives it.")
    error: str | None = Field(None, description="Why the reply was invalid.")
    problems: list[str] = Field(default_factory=list)
    parts: dict[str, float] = Field(default_factory=dict)
    action: dict[str, Any] | None = None
    score: float | None = Field(None, description="Given once the episode is over.")
    answer: Any = Field(None, description="The answer to a question.")


class Standing(State):
    score: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)


class Served(Environment):
    """It answers only from the list in `_questions`, so hidden state has no way out."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, for_task: Callable[[str | None], Env]) -> None:
        super().__init__()
        self._for_task = for_task
        self._env = for_task(None)
        self._episode: Episode | None = None

    def reset(self, seed: Any = None, episode_id: str | None = None, task: Any = None, **_: Any) -> Sight:
        if not (seed is None or type(seed) is int) or not (task is None or isinstance(task, str)):
            raise CourseError("seed must be a whole number, and task a name.")
        self._env = self._for_task(task)
        self._episode = Episode.start(self._env, random.randrange(10**6) if seed is None else seed)
        return Sight(prompt=self._episode.prompt, system=self._episode.env.system_prompt)

    def step(self, action: Move, timeout_s: float | None = None, **_: Any) -> Sight:
        if (episode := self._episode) is None:
            return Sight(error="No episode has begun. Connect to /ws and reset: HTTP /step keeps no state.")
        if action.ask is not None:
            questions = self._questions(episode.env)
            if action.ask not in questions:
                raise CourseError(f"Unknown question {action.ask!r}. Choose from: {', '.join(questions)}.")
            answer = _sendable(questions[action.ask](**action.arguments))
            return Sight(prompt=episode.prompt, done=episode.done, answer=answer)
        if episode.done:
            raise CourseError("The episode is over. Reset to start another.")
        step = episode.step(Reply(action.reply))
        episode.env.scaled(step.reward)  # raises, as a NaN would travel as null
        return Sight(**_sendable(vars(step) | {"score": episode.score() if step.done else None}))

    @property
    def state(self) -> Standing:
        if (episode := self._episode) is None:
            return Standing()
        return Standing(step_count=len(episode.turns), score=episode.score(), metrics=episode.env.metrics())

    def get_metadata(self) -> EnvironmentMetadata:
        return EnvironmentMetadata(name=self._env.name, description=self._env.system_prompt or self._env.name)

    def _questions(self, env: Any) -> dict[str, Callable[..., Any]]:
        scripts = {name: script for name, script in env.scripts().items() if name not in env.peeking}

        def about() -> dict[str, Any]:
            return {name: getattr(env, name) for name in DESCRIBED} | {
                "reward_range": [str(end) for end in env.reward_range],  # JSON has no infinity
                "schema": env.action_schema.model_json_schema(),
                "scripts": list(scripts),
                "cheats": list(env.cheats()),
                "can_sample": can_sample(env),
                "has_plans": bool(env.blind_plans()),
                "has_loops": True,
                "score_is_a_share": env.score_is_a_share,
                "reply_schema": env.reply_schema(),
                "schema_varies": type(env).reply_schema is not Env.reply_schema,
                # The client works these out for itself, and saves a request, unless they are overridden.
                "overrides": [n for n in ("seeds", "scaled") if getattr(type(env), n) is not getattr(Env, n)],
            }

        def noisy(action: dict[str, Any], noise: float, dice: list[int], count: int) -> dict[str, Any]:
            # `dice` is the protocol's name for the state of the client's random generator. It goes back
            # advanced, so the client's later draws are the ones that it would have made in process.
            if count > MOST_DRAWS:
                raise CourseError(f"count must be at most {MOST_DRAWS}.")
            rng = random.Random()
            rng.setstate((rng.VERSION, tuple(dice), None))
            return {"actions": env.noisy(action, noise, rng, count), "dice": rng.getstate()[1]}

        def play(table: dict[str, Any], name: str) -> Any:
            if name not in table:
                raise CourseError(f"{name!r} is not served. Choose from: {', '.join(table)}.")
            return table[name](env)

        preview = {"preview": lambda plan: asdict(env.preview(plan))} if hasattr(env, "preview") else {}
        return preview | {
            "about": about,
            "parse": lambda reply: asdict(env.parse(reply)),
            "script": lambda name: play(scripts, name),
            "cheat": lambda name: play(env.cheats(), name),
            "constant": lambda: constant_plan(self._env),
            "loops": lambda: loops(self._env),
            "noisy": noisy,
            "reply_schema": env.reply_schema,
            "restate": env.restate,
            "seeds": lambda split, count: _as_range(env.seeds(split, count)),
            "scaled": env.scaled,
            "self_play": env.self_play,
        }
