"""Origami as an environment: one prompt, one reply, two rewards."""

import copy
import functools
import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Env, Step
from grpo_course.core.replies import Parsed
from grpo_course.core.schemas import narrow, one_of_each, reply_schema
from grpo_course.envs.defaults import task_default
from grpo_course.envs.origami import policies, targets
from grpo_course.envs.origami.fold_format import to_pattern
from grpo_course.envs.origami.pattern import Pattern
from grpo_course.envs.origami.rewards import shape_match, valid_fold
from grpo_course.envs.origami.sheet import Sheet
from grpo_course.support.errors import CourseError

WEIGHTS = {"valid_fold": 0.2, "shape_match": 0.8}


class OrigamiEnv(Env):
    """The prompt describes a sheet and a shape. The reply is a crease pattern, which is then folded."""

    name = "origami"
    tasks = ("creases", *targets.FULL_TASKS, "classics")
    recipe: Mapping[str, Any] = {"noise": 0.6, "warm_steps": 80, "steps": 40, "validate_every": 10}
    race_constants = False  # a fold is slow, and the leaders are each right for one prompt: they are level

    def __init__(self, task: str | None = None) -> None:
        super().__init__(task)
        self.short = self.task == "creases"  # the reply lists only creases, and the FOLD is completed here
        self.reset(0)

    @task_default
    def action_schema(self) -> type[BaseModel]:
        return targets.ShortReply if self.short else targets.FoldReply

    @task_default
    def system_prompt(self) -> str:
        return targets.SHORT_SYSTEM if self.short else targets.FOLD_SYSTEM

    @task_default
    def reply_tokens(self) -> int:
        return targets.REPLY_TOKENS[self.task]

    def reset(self, seed: int) -> str:
        self.target = targets.make_target(self.task, seed)
        self.parts: dict[str, float] | None = None
        return self.target.prompt

    def parse(self, reply: str) -> Parsed:
        """A pattern's fields. Whether this sheet can be folded on them is for `step` to say."""
        parsed = super().parse(reply)
        if self.short:
            return parsed
        # FOLD allows any further key, so metadata is no blemish.
        return replace(parsed, problems=tuple(name for name in parsed.problems if name != "extra_field"))

    def reply_schema(self) -> dict[str, Any] | None:
        """In the short form, one crease at a whole distance. Of eight anywhere, few can be folded."""
        if self.action_schema is not targets.ShortReply:
            return super().reply_schema()
        sheet = self.target.sheet
        places = range(1, min(sheet.width, sheet.height))
        return one_of_each("creases", [narrow(reply_schema(targets.ShortCrease), at=places)])

    def step(self, reply: str) -> Step:
        if self.parts is not None:
            raise CourseError("This sheet has had its one reply. Call reset(seed) for another.")
        parsed = self.parse(reply)
        sheet = self.target.sheet
        action = parsed.action
        error = parsed.error
        problems = parsed.problems
        self.parts = dict.fromkeys(WEIGHTS, 0.0)
        if action is not None:
            try:
                dots = _folded_dots(sheet, json.dumps(action))
            except CourseError as failure:
                action = None
                problems = (*problems, "invalid_fold")
                error = str(failure)
            else:
                match = shape_match(dots, self.target_dots, sheet.width, sheet.height)
                self.parts = {"valid_fold": 1.0, "shape_match": match}
        reward = sum(WEIGHTS[name] * value for name, value in self.parts.items())
        prompt = "The paper is left unfolded." if error else "The paper is folded."
        return Step(prompt, reward, True, dict(self.parts), action, problems, error)

    def score(self) -> float:
        return self.parts["shape_match"] if self.parts else 0.0

    def fork(self) -> Self:
        return copy.copy(self)  # a step replaces `parts`, and nothing else ever changes

    def scripts(self) -> dict[str, Script]:
        return {"teacher": policies.teacher, "heuristic": policies.heuristic}

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        return policies.sample(self, rng)

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        if self.short:
            return policies.explore_short(action, noise, rng)
        return policies.explore_fold(action, self.target.sheet, noise, rng)

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        return policies.blind_plans(self)

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        return dict(policies.CHEATS)

    @property
    def target_dots(self) -> np.ndarray:
        """Where the target puts each dot of a grid on the paper."""
        return _target_dots(self.target)

    def pattern(self, action: dict[str, Any] | None = None) -> Pattern:
        """The crease pattern that an action stands for on this sheet, or with none, the target's."""
        sheet = self.target.sheet
        return _pattern(sheet, sheet.complete(self.target.creases) if action is None else action)

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A figure with a row per trajectory: its pattern, beside the folded and the target shapes."""
        from grpo_course.envs.origami.drawing import draw_attempts

        return draw_attempts(self, trajectories)


def _pattern(sheet: Sheet, action: dict[str, Any]) -> Pattern:
    fields = sheet.complete(sheet.read(action["creases"])) if "creases" in action else action
    pattern = to_pattern(fields)
    if "B" not in "".join(fields["edges_assignment"]).upper():
        raise CourseError("edges_assignment: no edge is marked B, so the paper has no boundary")
    return pattern


@functools.lru_cache(maxsize=2048)
def _folded_dots(sheet: Sheet, action: str) -> np.ndarray:
    """A group's replies repeat each other, and so do the sheets of a search."""
    return valid_fold(_pattern(sheet, json.loads(action)), sheet.width, sheet.height)


@functools.lru_cache(maxsize=1024)
def _target_dots(target: targets.Target) -> np.ndarray:
    return _folded_dots(target.sheet, json.dumps(target.sheet.complete(target.creases)))
