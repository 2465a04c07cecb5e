"""A user's own states as prompts. They hold no position, so nothing here reaches the engine."""

from collections.abc import Callable, Sequence

from pydantic import BaseModel

from grpo_course.core.env import Env, Step
from grpo_course.core.replies import Parsed
from grpo_course.envs.diplomacy import text
from grpo_course.envs.diplomacy.orders import looks_like_order
from grpo_course.envs.prompts import PromptsEnv


class StatesEnv(PromptsEnv):
    name = "diplomacy states"
    action_schema: type[BaseModel] = text.Orders
    penalties: Sequence[str] = ("repetition", "length")
    reply_tokens = 200
    note = (
        "These states hold no engine position. Training used the learned reward alone, no order was checked "
        "for legality, and each score is the reward model's opinion, not the result of a game."
    )

    def __init__(
        self, prompts: Sequence[str], judge: Callable[[str, str], float], game: Env | None = None
    ) -> None:
        """Replies are asked for and read as in `game`, because the warm start is played on its board."""
        rows = [{"prompt": prompt} for prompt in prompts]
        system_prompt = game.system_prompt if game else text.SYSTEM
        super().__init__(rows, lambda reply, row: judge(row["prompt"], self.restate(reply)), system_prompt)
        self.game = game
        self.action_schema = (game or type(self)).action_schema
        self.penalties = (game or type(self)).penalties

    def parse(self, reply: str) -> Parsed:
        return self.game.parse(reply) if self.game else text.or_plain_lines(reply, Env.parse(self, reply))

    def step(self, reply: str) -> Step:
        said = text.hear(reply, self.parse(reply))
        if not (orders := list(filter(looks_like_order, said.orders))):
            problems = said.problems or ("no_order",)
            error = said.error or "the reply gives no order"
            return Step("", 0.0, True, problems=problems, error=error)
        earned = super().step(reply).reward
        return Step("", earned, True, text.penalties(said.intent), {"orders": orders}, said.problems)

    def restate(self, reply: str) -> str:
        return str(text.hear(reply, self.parse(reply)))
