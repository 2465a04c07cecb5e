"""A Gymnasium environment with discrete actions, as `gym:ID`. Nothing here knows any of them by name."""

import copy
import json
import math
import random
import sys
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import Any, Self

import numpy as np
from pydantic import Field, create_model

from grpo_course.core.env import Action, Env, Step
from grpo_course.core.schemas import narrow
from grpo_course.support.errors import CourseError
from grpo_course.support.extras import require

MOST_STEPS = 200  # for one that sets no limit of its own
MOST_READINGS = 100
PROBE_EPISODES = 400
PROBE_STEPS = 10_000
REPLAY_EPISODES = 8


class GymEnv(Env):
    """The prompt lists the observation's numbers, and the score is a linear function of the return.

    Real numbers are shown as whole numbers of a unit, a third of their spread in random play: a small model
    reads those far better, in fewer tokens. The ends of `return_range` score 0 and 1, and by default come
    from random play too. Scores are never clipped to it, so they rank policies exactly as returns do. An
    invalid reply forfeits the episode. Other options go to `gymnasium.make`.
    """

    reward_range = (-math.inf, math.inf)
    score_is_a_share = False

    def __init__(self, name: str, return_range: Sequence[float] | None = None, **options: Any) -> None:
        super().__init__()
        self.name = f"gym:{name}"
        self.options = options
        self._game: Any = None
        self.played: tuple[int, ...] = ()
        self._idle: list[Any] = []  # games that no episode is using, shared by all forks
        game = self._make()
        if type(game.action_space).__name__ != "Discrete":
            raise CourseError(
                f"{self.name} has the actions {game.action_space}. Only Discrete ones work here."
            )
        self.actions = range(int(game.action_space.start), int(game.action_space.start + game.action_space.n))
        self.most_steps = game.spec.max_episode_steps or MOST_STEPS
        span: Any = (int, Field(ge=self.actions[0], le=self.actions[-1]))
        self.action_schema = create_model("Move", __base__=Action, action=span)
        self.system_prompt = f'Play {name}. Reply in JSON: "action", {self.actions[0]} to {self.actions[-1]}.'
        self.units, found, self.worst_return = self._probe(game)
        self.low, self.high = found if return_range is None else _checked(return_range)
        if not self._is_replayable():
            self.live = True
            self.note = (
                f"{self.name} does not repeat an episode from its seed and actions, so it plays one episode "
                "at a time. Keep its state on `self`, and draw from `self.np_random`."
            )
        self.reset(0)

    def reset(self, seed: int) -> str:
        self._game = self._game or self._borrow()
        self.seed = seed
        self.played = ()
        self.total = 0.0
        self.forfeited = False
        return self._show(*self._game.reset(seed=seed))

    def step(self, reply: str) -> Step:
        parsed = self.parse(reply)
        if parsed.action is None:
            self.forfeited = True
            return Step.of(parsed, "", 0.0, done=True)
        if self._game is None:  # a fork is only its seed and actions, until it is played
            self._game = self._borrow()
            self._game.reset(seed=self.seed)
            for action in self.played:
                self._game.step(action)
        observation, reward, ended, cut_short, info = self._game.step(parsed.action["action"])
        self.played = (*self.played, parsed.action["action"])
        self.total = self.total + float(reward)
        done = bool(ended or cut_short or len(self.played) == self.most_steps)
        return Step.of(parsed, self._show(observation, info), float(reward), done)

    def reply_schema(self) -> dict[str, Any] | None:
        return narrow(super().reply_schema(), action=self.legal) if self.legal else super().reply_schema()

    def score(self) -> float:
        # Where steps cost reward, forfeiting would otherwise be better than playing on.
        total = min(self.total, self.low, self.worst_return) if self.forfeited else self.total
        return (total - self.low) / (self.high - self.low)

    def metrics(self) -> dict[str, float]:
        return {"return": self.total, "outside return_range": float(not self.low <= self.total <= self.high)}

    def depends_on(self) -> dict[str, str]:
        options = self.options | {"return_range": [self.low, self.high]}
        return super().depends_on() | {
            "the environment's options": json.dumps(options, sort_keys=True, default=str)
        }

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._game = None
        return fork

    def __del__(self) -> None:
        if getattr(self, "_game", None) is not None:
            self._idle.append(self._game)

    def _borrow(self) -> Any:
        return self._idle.pop() if self._idle else self._make()

    def _make(self) -> Any:
        gymnasium = require("gymnasium", "gym")
        if self.name.count(":") > 1 and (directory := str(Path.cwd())) not in sys.path:  # gym:MODULE:ID
            sys.path.append(directory)
        try:
            return gymnasium.make(self.name.removeprefix("gym:"), disable_env_checker=True, **self.options)
        except Exception as failure:  # each environment's constructor raises its own kinds
            raise CourseError(f"Gymnasium can't make {self.name}: {failure}") from failure

    def _show(self, observation: Any, info: dict[str, Any]) -> str:
        mask = info.get("action_mask")
        self.legal = [] if mask is None else [a for a, ok in zip(self.actions, mask, strict=True) if ok]
        pairs = zip(self._readings(observation), self.units, strict=True)
        return "State: " + " ".join(str(round(value / unit)) for value, unit in pairs)

    def _readings(self, observation: Any) -> list[float]:
        if isinstance(observation, tuple | dict):
            parts = observation.values() if isinstance(observation, dict) else observation
            return [value for part in parts for value in self._readings(part)]
        values = np.ravel(observation)
        if values.dtype.kind not in "biuf" or len(values) > MOST_READINGS:
            raise CourseError(
                f"{self.name} shows {len(values):,} values of type {values.dtype}. An observation must be at "
                f"most {MOST_READINGS} numbers. For anything else, write an Env that puts it in words."
            )
        return values.tolist()

    def _is_replayable(self) -> bool:
        """Whether games that are stepped in turn behave as they do alone, which forks rely on."""

        def play_episode(seed: int) -> Iterator[str]:
            game, rng = self._borrow(), random.Random(seed)
            yield repr(self._readings(game.reset(seed=seed)[0]))
            for _ in range(self.most_steps):
                observation, reward, ended, cut_short, _ = game.step(rng.choice(self.actions))
                yield repr((self._readings(observation), reward))
                if ended or cut_short:
                    break
            self._idle.append(game)

        sequential = [list(play_episode(seed)) for seed in range(REPLAY_EPISODES)]
        return list(zip_longest(*sequential)) == list(zip_longest(*map(play_episode, range(REPLAY_EPISODES))))

    def _probe(self, game: Any) -> tuple[list[float], tuple[float, float], float]:
        """Play at random on train seeds, for each reading's unit, `return_range` and the worst return."""
        rng = random.Random(0)
        seen = []
        during = [0.0]
        last = [0.0]
        for seed in range(PROBE_EPISODES):
            seen.append(self._readings(game.reset(seed=seed)[0]))
            for _ in range(self.most_steps):
                observation, reward, ended, cut_short, _ = game.step(rng.choice(self.actions))
                seen.append(self._readings(observation))
                (last if ended else during).append(float(reward))
                if ended or cut_short:
                    break
            if len(seen) > PROBE_STEPS:
                break
        columns = np.array(seen, dtype=float).T
        units = [1.0 if (c == c.round()).all() else float(f"{c.std() / 3:.1g}") or 1.0 for c in columns]
        # With the extreme reward on every step, the range would be so wide that all good policies tied.
        typical = median(during[1:] or [0.0])
        low, high = (end(0.0, typical) * (self.most_steps - 1) + end(during + last) for end in (min, max))
        worst_return = min(during) * (self.most_steps - 1) + min(during + last)
        # Random play may never meet the prize. Then the threshold for "solved" says what there is to win.
        return units, (low, high or max(1.0, 2 * (game.spec.reward_threshold or 0))), worst_return


def _checked(ends: Any) -> tuple[float, float]:
    match ends:
        case [int() | float() as low, int() | float() as high] if -math.inf < low < high < math.inf:
            return float(low), float(high)
    raise CourseError(
        f"return_range must be the lowest and the highest return, such as [-1, 1], not {ends!r}."
    )
