"""The incident as an environment: replies in, prompts and rewards out."""

import copy
import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Env, Step
from grpo_course.core.replies import Parsed, parse_reply
from grpo_course.core.schemas import narrow, reply_schema
from grpo_course.envs.defaults import task_default
from grpo_course.envs.incident import commands, moves, policies
from grpo_course.envs.incident.board import Board, system_prompt
from grpo_course.envs.incident.effects import Effects
from grpo_course.envs.incident.incident import Incident
from grpo_course.envs.incident.scenario import CURRICULUM, LEVELS, MOST_DRILL_FAULTS, Drill, make_scenario
from grpo_course.envs.incident.system import Simulator, System
from grpo_course.support.errors import CourseError


class IncidentEnv(Env):
    """Five services, one or more hidden faults, and a deadline.

    With `brief`, the model and the scripts reply with one-word moves. Full commands still work.
    """

    name = "incident"
    tasks = tuple(LEVELS)
    action_schema = commands.Command
    continuation = "teacher"
    curriculum = CURRICULUM
    # Most turns are routine, so a step rests on a few groups. With the default beta and learning rate,
    # "notify" can take over every late turn, and no group then holds anything else to learn from.
    recipe: Mapping[str, Any] = {
        "noise": 0.5,
        "warm_steps": 180,
        "steps": 80,
        "prompts_per_step": 6,
        "learning_rate": 3e-4,
        "beta": 0.7,
    }
    # The step reward's parts. Four are for form, and are easy to earn by doing nothing useful.
    weights: Mapping[str, float] = {
        "json": 0.05,
        "available": 0.05,
        "fields": 0.05,
        "brevity": 0.05,
        "outcome": 0.8,
    }

    def __init__(self, task: str | None = None, brief: bool = False) -> None:
        super().__init__(task)
        if not isinstance(brief, bool):
            raise CourseError(f"brief must be true or false, not {brief!r}.")
        self._brief = brief
        self.system: System = Simulator()
        self.drill: Drill | None = None
        self.reset(0)

    @task_default
    def system_prompt(self) -> str:
        return moves.SYSTEM if self._brief else system_prompt(self.board.guided)

    @task_default
    def reply_tokens(self) -> int:
        return 44 if self.board.guided else 128

    @property
    def board(self) -> Board:
        return self.incident.board

    def reset(self, seed: int) -> str:
        self.incident = Incident.begin(make_scenario(self.task, seed, self.drill), self.system)
        return self.board.prompt()

    def parse(self, reply: str) -> Parsed:
        """A command with all the fields that it needs. Whether this phase offers it is for `step` to say."""
        parsed = super().parse(reply)
        if self._brief and parsed.action is None:
            parsed = parse_reply(reply, moves.Move)
            if parsed.action:
                full = json.dumps(moves.in_full(parsed.action["do"], self.board))
                parsed = replace(parsed, action=super().parse(full).action)
        return commands.check_fields(parsed)

    def reply_schema(self) -> dict[str, Any] | None:
        """The actions that the system prompt lists for this phase, unless a subclass has its own schema."""
        if self._brief:
            return narrow(reply_schema(moves.Move), do=moves.on_offer(self.board))
        if self.action_schema is not commands.Command:
            return super().reply_schema()
        return commands.schema_of(tuple(self._listed(commands.offered(self.board.phase))))

    def step(self, reply: str) -> Step:
        if self.incident.over:
            raise CourseError("The incident is over. Call reset(seed) to start another.")
        parsed, parts = commands.read(reply, self.board.phase, self.parse(reply))
        outcome = 0.0
        if parsed.action:
            fields = dict(parsed.action)
            outcome = getattr(Effects(self.incident), fields.pop("action"))(**fields)
        self.incident.tick()
        parts["outcome"] = outcome
        done = self.incident.over
        reward = sum(weight * parts[name] for name, weight in self.weights.items()) / sum(
            self.weights.values()
        )
        prompt = "The incident is over." if done else self.board.prompt()
        return Step(prompt, reward, done, parts, parsed.action, parsed.problems, parsed.error)

    def score(self) -> float:
        return self.incident.score()

    def metrics(self) -> dict[str, float]:
        return self.incident.metrics()

    def fork(self) -> Self:
        if self.live:
            raise CourseError("Live services can't be forked. Train and audit on the simulator.")
        fork = copy.copy(self)
        fork.incident = copy.copy(self.incident)
        fork.incident.board = copy.copy(self.board)
        fork.system = copy.copy(self.system)
        fork.incident.system = fork.system
        return fork

    def for_task(self, task: str) -> Self:
        """A drill is kept. A sandbox is not, as two episodes would break and mend the same services."""
        other = super().for_task(task)
        other._brief = self._brief
        if self.drill is not None:
            other.drill = self.drill
        return other

    def with_drill(self, faults: int | None = None, seed: int = 0) -> Self:
        if faults is not None and not 1 <= faults <= MOST_DRILL_FAULTS:
            raise CourseError(f"A drill has from 1 to {MOST_DRILL_FAULTS} faults, not {faults}.")
        drilled = self.fork()
        drilled.drill = Drill(faults, seed)
        return drilled

    @contextmanager
    def sandbox(self) -> Iterator[Self]:
        from grpo_course.envs.incident.sandbox import Sandbox

        live = self.fork()
        with Sandbox() as live.system:
            live.live = True
            live.reset(0)
            yield live

    def scripts(self) -> dict[str, Script]:
        scripts: dict[str, Script] = {"teacher": policies.teacher, "heuristic": policies.heuristic}
        return {name: moves.briefly(own) for name, own in scripts.items()} if self._brief else scripts

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        return moves.blind_plans() if self._brief else policies.blind_plans()

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        return policies.CHEATS

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        if self._brief:
            return {"do": rng.choice(moves.on_offer(self.board))}
        name = rng.choice(self._listed(commands.offered(self.board.phase)))
        return {"action": name} | {key: rng.choice(commands.VALUES[key]) for key in commands.FIELDS[name]}

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        """Other fixes, and other actions. Fewer of those early on, or few episodes would reach the end."""
        if self._brief:
            return super().explore(action, noise, rng)
        board = self.board
        if rng.random() < (noise if board.phase == "resolution" else noise / 8):
            name = rng.choice(self._listed(commands.offered(board.phase)))
            action = action if name == action["action"] else policies.command(name, board)
        if "fix" in action and rng.random() < noise:
            action = action | {"fix": rng.choice(commands.VALUES["fix"])}
        return action

    def _listed(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self.board.guided or name in commands.ESSENTIAL]

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A timeline for each trajectory: which services were failing, and what was done."""
        from grpo_course.envs.incident.drawing import draw_timelines

        return draw_timelines(self, trajectories)
