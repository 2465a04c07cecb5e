"""Prompts whose answer may take a few tool calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpo_course.core.env import Step
from grpo_course.core.episodes import Messages
from grpo_course.core.replies import Reply
from grpo_course.envs.grading import Function
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.envs.tool_calls import Tools, call_messages
from grpo_course.support.user_code import code_digest, digest

MOST_CALLS = 4  # in an episode; one more ends it with no answer


class ToolEnv(PromptsEnv):
    """Each reply is a call, whose result is the next prompt, or else the answer, which ends the episode.

    A result is only ever part of a prompt, so it carries no loss. The other arguments are `PromptsEnv`'s.
    """

    name = "tools"
    reply_tokens = 96
    penalises_once = True
    # No other prompt's answer could stand in for a playout, so the model plays each episode out itself.
    recipe: Mapping[str, Any] = {"groups": "episodes"}

    def __init__(
        self,
        rows: Any,
        reward: Function | Sequence[Function],
        tools: Sequence[Callable[..., Any]],
        system_prompt: str = "",
        **options: Any,
    ) -> None:
        self.tools = Tools(tools)
        super().__init__(rows, reward, system_prompt, **options)

    def reset(self, seed: int) -> str:
        self.calls = 0
        self.errors = 0
        return super().reset(seed)

    def conversation(self) -> Messages:
        return self.tools.offer(super().conversation())

    def retell(self, exchange: Messages) -> Messages:
        """What follows a call is its result. No tool is run."""
        told = exchange[:1]
        for reply, result in zip(exchange[1::2], exchange[2::2], strict=True):
            parsed = self.tools.parse(reply["content"])
            told += (
                call_messages(parsed.action, result["content"], reply["content"])
                if parsed and parsed.action
                else [reply, result]
            )
        return self.tools.offer(super().retell(told))

    def hear(self, reply: Reply) -> Step:
        if reply.truncated or (parsed := self.tools.parse(reply.text)) is None:
            return super().hear(reply)
        self.calls += 1
        if self.calls > MOST_CALLS:
            return self.forfeit("too_many_calls", f"an episode may make {MOST_CALLS} calls")
        said, raised = self.tools.answer(reply.text, parsed)
        self.errors += raised
        self.said = [*self.said, *said]  # a new list, as forks share the old one
        return Step.of(parsed, said[-1]["content"], 0.0, False)

    def metrics(self) -> dict[str, float]:
        return {"tool calls": self.calls, "tool errors": self.errors}

    def depends_on(self) -> dict[str, str]:
        return super().depends_on() | {
            "the tools": digest(list(map(code_digest, self.tools.functions.values())))
        }
