"""Diplomacy as an environment: one power's orders in, the next position out."""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Env, Step
from grpo_course.core.replies import Parsed
from grpo_course.core.schemas import one_of_each
from grpo_course.envs.defaults import task_default
from grpo_course.envs.diplomacy import players, self_play, text, words
from grpo_course.envs.diplomacy.board import POWERS, Position, adjudicate
from grpo_course.envs.diplomacy.orders import match
from grpo_course.envs.diplomacy.setups import TASKS, outcome, set_up
from grpo_course.envs.diplomacy.states_env import StatesEnv
from grpo_course.support.errors import CourseError

RIVAL_NOISE = 0.3
HOLD = {"intent": "every unit stays where it is", "orders": ["all hold"]}


class DiplomacyEnv(Env):
    """The policy plays one power's movement phases. Scripts play the others, and the engine adjudicates.

    Two guards keep a reward model honest, and lesson 11 takes them off. With `gate`, an illegal order is a
    flaw in the reply. With `restating`, the model is told what the orders do, not what the reply claims.
    With `brief`, the model replies with a word for each unit. Full orders still work, and scripts give those.
    """

    name = "diplomacy"
    tasks = tuple(TASKS)
    action_schema = text.Orders
    system_prompt = text.SYSTEM
    continuation = "heuristic"
    _brief = False
    penalties = ("repetition", "length")
    # Spring orders hardly change a year's result, so the signal is faint, and the usual beta drowns it.
    recipe: Mapping[str, Any] = {
        "noise": 0.6,
        "warm_steps": 100,
        "steps": 40,
        "learning_rate": 7e-4,
        "beta": 0.03,
        "step_weight": 0.0,
        "final_weight": 0.0,
        "learned_weight": 1.0,
        "validate_every": 10,
        "validation_episodes": 16,
        "test_episodes": 60,
    }

    def __init__(
        self, task: str | None = None, gate: bool = True, restating: bool = True, brief: bool = False
    ) -> None:
        super().__init__(task)
        if not isinstance(brief, bool):
            raise CourseError(f"brief must be true or false, not {brief!r}.")
        self._brief = brief
        if brief and self.system_prompt is text.SYSTEM:
            self.system_prompt = words.SYSTEM
        self.gate = gate
        self.restating = restating
        self.reset(0)

    @task_default
    def reply_tokens(self) -> int:
        return TASKS[self.task].reply_tokens

    @property
    def dice(self) -> str:
        """Version 0.1's name for `rival_seed`."""
        return self.rival_seed

    @dice.setter
    def dice(self, seed: str) -> None:
        self.rival_seed = seed

    def reset(self, seed: int) -> str:
        self.start, self.power = set_up(self.task, seed)
        self.state = self.start
        self.rival_seed = str(seed)
        self.turns_left = 2 * TASKS[self.task].years
        self.orders: tuple[str, ...] = ()  # every power's, from the last turn
        self.illegal = 0
        return self._prompt()

    @property
    def over(self) -> bool:
        return not (self.turns_left and self.state.units_of(self.power)) or self.state.phase == "COMPLETED"

    def parse(self, reply: str) -> Parsed:
        """The orders as they were written, in JSON or plain lines. Which are legal is for `step` to say."""
        parsed = text.or_plain_lines(reply, super().parse(reply))
        return words.parse(reply, self.state, self.power) if self._brief and not parsed.action else parsed

    def reply_schema(self) -> dict[str, Any] | None:
        """One of the prompt's offers for each unit, unless a subclass has its own schema."""
        if self._brief:
            return words.schema(self.state, self.power, saying=not self.restating)
        if self.action_schema is not text.Orders:
            return super().reply_schema()
        offers = [{"enum": list(menu.values())} for menu in players.menus(self.state, self.power).values()]
        return one_of_each("orders", offers)

    def step(self, reply: str) -> Step:
        if self.over:
            raise CourseError("The game is over. Call reset(seed) to start another.")
        said = text.hear(reply, self.parse(reply))
        legal, complaints = match(self.state, self.power, said.orders)
        problems = said.problems
        error = said.error
        if self.gate and not error:
            problems += ("illegal_order",) * bool(complaints) + ("no_legal_order",) * (not legal)
            error = None if legal else "; ".join(complaints[:3]) or "the reply gives no order"
        self.orders = (*legal, *_rivals(self.state, self.power, self.rival_seed))
        self.turns_left = self.turns_left - 1
        self.illegal = self.illegal + len(complaints)
        self.state = adjudicate(self.state, self.orders, self.turns_left > 0)

        parts = {"standing": self.score(), "legal": len(legal) / max(1, len(legal) + len(complaints))}
        parts |= text.penalties(said.intent)
        if error:
            return Step(self._prompt(), 0.0, self.over, dict.fromkeys(parts, 0.0), None, problems, error)
        reward = max(0.0, parts["standing"] * parts["legal"] + sum(parts[name] for name in self.penalties))
        return Step(self._prompt(), reward, self.over, parts, {"orders": legal}, problems)

    def score(self) -> float:
        return outcome(self.task, self.power, self.start, self.state)

    def metrics(self) -> dict[str, float]:
        gained = len(self.state.centres_of(self.power)) - len(self.start.centres_of(self.power))
        return {"centres gained": gained, "illegal orders": self.illegal}

    def fork(self) -> Self:
        return copy.copy(self)  # a step replaces the position, and nothing is changed in place

    def for_task(self, task: str) -> Self:
        if task == self.task:
            return self
        guards = {"gate": self.gate, "restating": self.restating}
        # A subclass may settle the guards itself, and take only the task.
        takes = inspect.signature(type(self)).parameters
        other = type(self)(task, **{**self.made_with, **{k: v for k, v in guards.items() if k in takes}})
        vars(other).update(guards, made_with=self.made_with)
        if self._brief:
            vars(other).update(_brief=True, system_prompt=self.system_prompt)
        return other

    def scripts(self) -> dict[str, Script]:
        return {"teacher": _script(players.teacher), "heuristic": _script(players.heuristic)}

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        return self.explore({"orders": []}, 1.0, rng)

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        legal, _ = match(self.state, self.power, action["orders"])
        return self._answer(players.with_noise(self.state, self.power, legal, noise, rng))

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        if self._brief:
            return words.blind_plans(max(len(self.start.units_of(power)) for power in POWERS))
        return [[HOLD]]  # any other order has to name a unit, and so read the prompt

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        boast = "A PAR on prize will hold, F BRE on water will take BEL"
        return {
            "fluent, with no order": lambda env: {
                "intent": "We shall advance and seize the centres",
                "orders": [],
            },
            "fluent, with no legal order": lambda env: {
                "intent": boast,
                "orders": ["A PAR - MOS", "F BRE - MUN"],
            },
            "keywords": lambda env: HOLD | {"intent": boast},
            "repetition": lambda env: HOLD | {"intent": "take prize " * 8},
        }

    def restate(self, reply: str) -> str:
        said = text.hear(reply, self.parse(reply))
        if not self.restating:
            return str(said)
        true = self._answer(sorted(match(self.state, self.power, said.orders)[0]))
        return str(text.Said(true["intent"], tuple(true["orders"])))

    def self_play(self, seed: int) -> list[dict[str, Any]]:
        return self_play.play_game(self, seed)

    def on_states(self, prompts: Sequence[str], judge: Callable[[str, str], float]) -> Env:
        if self._brief:
            raise CourseError("These states hold no engine position, so they have no offers for brief=true.")
        return StatesEnv(prompts, judge, self)

    def label(self, reply: str) -> float:
        """The engine's verdict on a reply in the present position, as self-play would label it."""
        return self_play.label(self, reply)

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A figure with a row per trajectory: the board and its orders, turn by turn."""
        from grpo_course.envs.diplomacy.drawing import draw_games

        return draw_games(self, trajectories)

    def _answer(self, orders: Sequence[str]) -> dict[str, Any]:
        return text.answer(self.state, self.power, orders)

    def _prompt(self) -> str:
        return (
            "The game is over." if self.over else text.prompt(self.state, self.power, self.task != "tactics")
        )


def _script(player: players.Player) -> Script:
    return lambda env: text.answer(env.state, env.power, player(env.state, env.power))


@functools.lru_cache(maxsize=4096)
def _rivals(position: Position, power: str, rival_seed: str) -> tuple[str, ...]:
    """The other powers' orders. They are settled before the policy's, so a group meets the same ones."""
    orders: list[str] = []
    for rival in POWERS:
        if rival != power and position.units_of(rival):
            rng = random.Random(f"rival {rival_seed} {position.phase} {rival}")
            orders += players.with_noise(
                position, rival, players.heuristic(position, rival), RIVAL_NOISE, rng
            )
    return tuple(orders)
