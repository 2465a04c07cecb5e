"""A server that we didn't write, played from its published schema alone."""

import json
import math
import random
from typing import Any, Self

from grpo_course.core.env import Step
from grpo_course.core.policies import can_sample
from grpo_course.core.replies import Parsed
from grpo_course.remote.links import Message, Raised, Refused
from grpo_course.remote.pool import Pool, Trail
from grpo_course.remote.rejections import Control
from grpo_course.remote.remote_env import RemoteEnv
from grpo_course.remote.schema import Spec, action_model, explain, published_reply
from grpo_course.remote.tools import Tools
from grpo_course.support.errors import CourseError

GUESSES = 20  # actions that a server may reject in a row before it is taken to play none
MAX_TURNS = 1000  # for a server that ends its episodes itself
ENDLESS_TURNS = 200  # for one that ended no trial episode, as for a Gymnasium environment with no limit
MAX_INVALID_REPLIES = 20  # in a row


class ForeignEnv(RemoteEnv):
    """The observation is the prompt, and a reply that fits the schema is the action. Others aren't sent.

    A schema doesn't say whether the server heeds seeds, so `connect` has `probe` find out before any play.
    """

    def __init__(
        self,
        pool: Pool,
        about: Message,
        schema: tuple[Spec, Spec],
        reset_args: Message,
        max_turns: int | None,
        reward_range: tuple[float, float] | None,
        graded: bool,
        has_tools: bool = False,
    ) -> None:
        super().__init__(pool)
        self.name = about["name"]
        self.reset_args = reset_args
        self.task = str(reset_args.get("task", "default"))
        self.tasks = (self.task,)
        self.requested_max_turns = max_turns
        self.max_turns = max_turns or MAX_TURNS
        self.graded = graded
        self.reward_range = reward_range or (-math.inf, math.inf)
        self.scores_return = False  # `probe` sets it for a server with no grade and no `reward_range`
        self.forfeit_penalty = 0.0
        self._control = Control(pool)
        self.reset(0)
        self.tools = Tools.listed_by(pool, self.trail) if has_tools else None
        if self.tools:
            schema = self.tools.schema, self.tools.schema
        self.action_schema = action_model(*schema)
        self._reply_schema = published_reply(*schema)
        fields = len(self.action_schema.model_fields) + (self.tools.most_arguments if self.tools else 0)
        self.reply_tokens = 24 + 20 * fields
        self.system_prompt = (
            f"{about['description']} Reply with one JSON object: {explain(*schema)}. {self.tools or ''}"
        ).strip()

    def reset(self, seed: int) -> str:
        try:
            self.start(seed)
        except (Raised, Refused) as failure:
            raise CourseError(
                f"The reset of {self.pool.name} failed: {str(failure).rstrip('.')}. If it needs arguments, "
                "give each with --env-arg KEY=VALUE."
            ) from None
        return self._prompt()

    def start(self, seed: int, patient: bool = True) -> None:
        self.trail = Trail()
        self.ended = False
        self.paid: tuple[float | None, ...] = ()  # for each turn, with None for an invalid reply
        self._rejected: dict[str, str] = {}  # in the present state. Forks share it until they move.
        self._doubt: Raised | None = None
        self._grade: tuple[float | None] | None = None
        self._move("reset", {"seed": seed} | self.reset_args, patient)

    def parse(self, reply: str) -> Parsed:
        parsed = super().parse(reply)
        if self.tools and parsed.action is not None and (fault := self.tools.fault(parsed.action)):
            return Parsed(None, ("wrong_type",), f"arguments: {fault}")
        return parsed

    def reply_schema(self) -> Spec:
        return self._reply_schema

    def depends_on(self) -> dict[str, str]:
        max_turns = self.requested_max_turns or 20  # stored runs record the default as 20
        options = json.dumps([self.reset_args, max_turns, self.reward_range], sort_keys=True)
        return super().depends_on() | {"the environment's options": options}

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        return self.tools.sample(rng) if self.tools else super().sample_action(rng)

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        if self.tools:  # arguments only fit their own tool
            return self.sample_action(rng) if rng.random() < noise else action
        return super().explore(action, noise, rng)

    def step(self, reply: str) -> Step:
        parsed = self.parse(reply)
        reward = None
        if parsed.action is not None:
            try:
                answer = self._play(self._data(parsed.action))
            except Refused as refusal:
                parsed = Parsed(None, ("refused",), f"the server refused it: {refusal}")
            else:
                self._control.remember(self.trail)
                reward = self._number("reward", answer.get("reward") or 0)
                self.ended = bool(answer.get("done"))
                self._rejected = {}
        self.paid += (reward,)
        is_stuck = self.paid[-MAX_INVALID_REPLIES:] == (None,) * MAX_INVALID_REPLIES
        done = self.ended or is_stuck or len(self.paid) >= self.max_turns
        if done and self._doubt:
            self._grade = (self.grade(),)
            self.settle()
        return Step.of(parsed, self._prompt(), reward or 0.0, done)

    def settle(self) -> None:
        """Without replays, asking whether the server is well ends the episode. So that waits until now."""
        if failure := self._doubt:
            self._require_health(failure)
            self._control.tell_once(failure)
            self._doubt = None

    def grade(self) -> float | None:
        if self._grade:
            return self._grade[0]
        grade = self._standing()["score"] if self.graded else None
        return None if grade is None else self._number("grade", grade)

    def score(self) -> float | None:
        if (grade := self.grade()) is not None or not self.scores_return:
            return grade
        # An invalid reply is never sent. Where steps cost reward, stalling must not raise the score.
        is_forfeited = not self.ended and None in self.paid
        return self.metrics()["total reward"] - (self.forfeit_penalty if is_forfeited else 0.0)

    def metrics(self) -> dict[str, float]:
        return {"total reward": float(sum(filter(None, self.paid))), "cut short": float(not self.ended)}

    def for_task(self, task: str) -> Self:
        if task not in (self.task, self.reset_args.get("task")):
            raise CourseError(f"Connect to {self.pool.name} again, with the task {task!r}.")
        return self

    def _play(self, action: Message) -> Message:
        """The server's answer. It is `Refused` if the server raises on this action and plays others."""
        if (key := json.dumps(action)) in self._rejected:
            raise Refused(self._rejected[key])
        try:
            return self._move("step", action, patient=False)
        except Raised as raised:
            failure = raised
        if not self.pool.replayable:
            self._doubt = failure
            raise Refused(str(failure))
        self._require_health(failure)
        try:
            answer, trail = self.pool.request(self.trail, {"type": "step", "data": action}, True, False)
        except Raised:
            self._control.tell_once(failure)
            self._rejected[key] = str(failure)
            raise Refused(str(failure)) from None
        if not failure.may_pass:  # the action was legal after all, so the environment has a fault
            raise failure
        self.trail = trail
        self.pool.retries = self.pool.retries + 1
        return answer

    def _require_health(self, failure: Raised) -> None:
        rng = random.Random(0)
        guesses = (self._data(self.sample_action(rng)) for _ in range(GUESSES if can_sample(self) else 0))
        self._control.require_health(failure, self.trail.messages[0]["data"], guesses)

    def _data(self, action: dict[str, Any]) -> Message:
        given = {name: value for name, value in action.items() if value is not None}
        return given | ({"type": "call_tool"} if self.tools else {})

    def _prompt(self) -> str:
        seen = self.trail.shown[-1]["observation"]
        return seen if isinstance(seen, str) else json.dumps(seen, ensure_ascii=False)

    def _number(self, what: str, value: Any) -> float:
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise CourseError(f"{self.pool.name} gave a {what} of {value!r}, which is not a finite number.")
        return float(value)
