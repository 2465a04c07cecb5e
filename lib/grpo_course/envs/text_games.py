"""One of TextArena's single-player games, as `textarena:ID`. Nothing here knows any of them by name."""

import copy
import json
import random
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

from grpo_course.core.env import Env, Step
from grpo_course.core.replies import without_thinking
from grpo_course.envs.prompts import FreeText
from grpo_course.support.errors import CourseError
from grpo_course.support.extras import require

MOST_TURNS = 100  # for a game that sets no limit of its own


class TextArenaEnv(Env):
    """The prompt is the game's own observation, and the score is its reward, with a loss as 0.

    A move that the game rejects is an invalid reply. Options go to `textarena.make`.
    """

    action_schema = FreeText
    system_prompt = "Reply with only your move, in square brackets."
    reply_tokens = 32
    recipe: Mapping[str, Any] = {"groups": "episodes"}  # free text gives a playout nothing to go on

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__()
        self.name = f"textarena:{name}"
        self.options = options
        library = require("textarena", "textarena")
        self.luck = random.Random(0).getstate()
        try:
            self._blank = self._with_own_luck(lambda: library.make(name, **options))
            opening = self.reset(0)
        except Exception as failure:  # an unknown name or option, a second player, or a missing word list
            cause = " ".join(str(failure).replace("*", "").split())[:300]
            raise CourseError(f"TextArena can't start {name} for one player: {cause}") from failure
        if not isinstance(opening, str):
            raise CourseError(f"{name} gives no text. Choose a version whose name doesn't end in -raw.")
        self.examples = re.findall(r"\[(?!GAME\]|Player)[^\[\]\n]{1,30}\]", opening)

    def reset(self, seed: int) -> str:
        self.game = copy.deepcopy(self._blank)  # its wrappers would remember the last episode
        self.luck = random.Random(seed).getstate()
        self.turns = 0
        self.earned = 0.0
        self._with_own_luck(lambda: self.game.reset(num_players=1, seed=seed))
        return self.game.get_observation()[1]

    def step(self, reply: str) -> Step:
        move = without_thinking(reply).strip()
        done, _ = self._with_own_luck(lambda: self.game.step(move))
        self.turns += 1
        state = self.game.state
        rejected = state.game_info[0]["invalid_move"] or (not done and getattr(state, "error_count", 0))
        if done:
            reward = self.game.close()[0][0]
            # Some games swap the reason and the reward when they end on an invalid move, which is a loss.
            self.earned = 0.0 if rejected and isinstance(reward, str) else min(1.0, max(0.0, float(reward)))
        prompt = self.game.get_observation()[1]
        done = done or self.turns == MOST_TURNS
        if rejected:
            return Step(prompt, 0.0, done, problems=("refused",), error="the game rejected the move")
        return Step(prompt, self.earned, done, action={"text": move})

    def reply_schema(self) -> None:
        return None

    def score(self) -> float:
        return self.earned

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork.game = copy.deepcopy(self.game)
        return fork

    def blind_plans(self) -> list[list[Any]]:
        """`constant` plays the moves that the rules give as examples: one of them, or each in turn."""
        moves = list(dict.fromkeys(self.examples))[:8]
        return [[move] for move in moves] + ([moves] if len(moves) > 1 else [])

    def depends_on(self) -> dict[str, str]:
        return super().depends_on() | {"the environment's options": json.dumps(self.options, sort_keys=True)}

    def _with_own_luck(self, play: Callable[[], Any]) -> Any:
        """The games draw from Python's shared generator. Episodes run side by side, so each keeps its own."""
        shared = random.getstate()
        random.setstate(self.luck)
        try:
            return play()
        finally:
            self.luck = random.getstate()
            random.setstate(shared)
