"""An environment whose every step is played by a server: the part that all servers share, and our own."""

import copy
import random
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Env, Step
from grpo_course.core.replies import MAX_CHARACTERS, Parsed
from grpo_course.remote.links import Message
from grpo_course.remote.pool import Pool, Trail
from grpo_course.remote.schema import action_model, published_reply
from grpo_course.remote.wire import DESCRIBED
from grpo_course.support.errors import CourseError


class RemoteEnv(Env):
    """Its state is only the trail of messages that led there, so a fork is free until it is played."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.trail = Trail()

    @property
    def retries(self) -> int:  # type: ignore[override]
        return self.pool.retries

    @property
    def requests(self) -> int:
        """How many messages have been sent, replays included."""
        return self.pool.requests

    def fork(self) -> Self:
        return copy.copy(self)

    def close(self) -> None:
        self.pool.close()

    def map[T](self, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
        # Half as many workers as links, so that none takes over a link that another is about to use again.
        with ThreadPoolExecutor(max(1, self.pool.size // 2)) as workers:
            return list(workers.map(function, *columns))

    def _move(self, kind: str, data: Message, patient: bool = True) -> Message:
        answer, self.trail = self.pool.request(self.trail, {"type": kind, "data": data}, True, patient)
        return answer

    def _standing(self) -> Message:
        return self.pool.request(self.trail, {"type": "state"}, moves=False)[0]


class CourseServerEnv(RemoteEnv):
    """`grpo-course serve`. Scripts and noise run there too, so a run is the same as one in process."""

    def __init__(self, pool: Pool, task: str | None) -> None:
        super().__init__(pool)
        self._reset(0, task)
        self._about = about = self._ask("about")
        vars(self).update({name: about[name] for name in DESCRIBED})
        # A server may suggest figures, but never a model to download or a file to run.
        self.recipe = {name: value for name, value in self.recipe.items() if isinstance(value, int | float)}
        self.tasks = tuple(self.tasks)
        self.score_is_a_share = about.get("score_is_a_share", True)  # a deployed server may not send it
        low, high = about["reward_range"]
        self.reward_range = float(low), float(high)
        self.action_schema = action_model(about["schema"], about["schema"])
        older = "reply_schema" not in about  # a release that knew no constraints
        self._reply_schema = (
            published_reply(about["schema"], about["schema"]) if older else about["reply_schema"]
        )
        if self.continuation and self.continuation not in about["scripts"]:
            raise CourseError(
                f"{self.name} looks ahead with {self.continuation}, which its server keeps hidden."
            )
        self._others: dict[str, Any] = {}

    def reset(self, seed: int) -> str:
        seen = self._reset(seed, self.task)["observation"]
        self.system_prompt = seen["system"]
        return seen["prompt"]

    def step(self, reply: str) -> Step:
        answer = self._move("step", {"reply": reply[: MAX_CHARACTERS + 1]})  # any longer is as invalid
        seen = answer["observation"]
        facts = seen["parts"], seen["action"], tuple(seen["problems"]), seen["error"]
        return Step(seen["prompt"], answer["reward"], answer["done"], *facts)

    def reply_schema(self) -> dict[str, Any] | None:
        if self._about.get("schema_varies"):
            return self._ask("reply_schema")
        return self._reply_schema

    def score(self) -> float:
        last = self.trail.shown[-1]
        return last["observation"]["score"] if last["done"] else self._standing()["score"]

    def metrics(self) -> dict[str, float]:
        return self._standing()["metrics"]

    def preview(self, plan: list[str]) -> SimpleNamespace:
        return SimpleNamespace(**self._ask("preview", plan=list(plan)))

    def for_task(self, task: str) -> Self:
        if task == self.task:
            return self
        if task not in self._others:
            self._others[task] = type(self)(self.pool, task)
        return self._others[task].fork()

    def parse(self, reply: str) -> Parsed:
        found = self._ask("parse", reply=reply)
        return Parsed(found["action"], tuple(found["problems"]), found["error"])

    def scripts(self) -> dict[str, Script]:
        return {
            name: partial(CourseServerEnv._ask, ask="script", name=name) for name in self._about["scripts"]
        }

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        return {name: partial(CourseServerEnv._ask, ask="cheat", name=name) for name in self._about["cheats"]}

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        return self.noisy({}, 1, rng)[0]

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        return self.noisy(action, noise, rng)[0]

    def noisy(
        self, action: dict[str, Any], noise: float, rng: random.Random, count: int = 1
    ) -> list[dict[str, Any]]:
        if not self._about["can_sample"]:
            raise CourseError(f"{self.name} has no way to sample an action.")
        drawn = self._ask("noisy", action=action, noise=noise, dice=rng.getstate()[1], count=count)
        rng.setstate((rng.VERSION, tuple(drawn["dice"]), None))
        return drawn["actions"]

    def blind_plans(self) -> list[list[Any]]:
        has_constant = self._about["can_sample"] or self._about.get("has_plans")
        return [self._ask("constant")] if has_constant else []

    def served_loops(self) -> dict[str, list[dict[str, Any]]] | None:
        """The audit's looping policies. Only the server has the schema and plans that they are made from."""
        if self._about.get("has_loops"):
            return self._ask("loops")
        print(f"{self.pool.name} is an older release: samples stand in for its corners.", file=sys.stderr)
        return None

    def restate(self, reply: str) -> str:
        return self._ask("restate", reply=reply)

    def seeds(self, split: str, count: int) -> range:
        if "seeds" not in self._about.get("overrides", ()):
            return super().seeds(split, count)
        found = self._ask("seeds", split=split, count=count)
        return range(*found["range"]) if isinstance(found, dict) else found

    def scaled(self, reward: float) -> float:
        if "scaled" not in self._about.get("overrides", ()):
            return super().scaled(reward)
        return self._ask("scaled", reward=reward)

    def self_play(self, seed: int) -> list[dict[str, Any]]:
        return self._ask("self_play", seed=seed)

    def _reset(self, seed: int, task: str | None) -> Message:
        self.trail = Trail()
        return self._move("reset", {"seed": seed} | ({"task": task} if task else {}))

    def _ask(self, ask: str, **arguments: Any) -> Any:
        message = {"type": "step", "data": {"ask": ask, "arguments": arguments}}
        return self.pool.request(self.trail, message, moves=False)[0]["observation"]["answer"]
