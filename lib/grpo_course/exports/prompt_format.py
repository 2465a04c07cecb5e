"""What every request to a run's model shares. Anything that varies by test case is data, and is excluded."""

from dataclasses import dataclass
from typing import Any

from grpo_course.core.episodes import Messages, chat
from grpo_course.exports.finished import FinishedRun


@dataclass(frozen=True)
class PromptFormat:
    system: str
    tools: list[dict[str, Any]] | None
    schema: dict[str, Any] | None  # None if decoding was unconstrained, or if schema_varies
    schema_varies: bool
    context_varies: bool  # test cases had their own system prompts or example messages

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or self.schema_varies

    def make_messages(self, prompt: str) -> Messages:
        first, *others = chat(self.system, prompt)
        tools: dict[str, Any] = {"tools": self.tools} if self.tools else {}
        return [first | tools, *others]


def read_prompt_format(run: FinishedRun) -> PromptFormat:
    episodes = run.test_episodes()
    env_systems = {episode.system for episode in episodes}
    chats = run.report.get("test_messages", [])
    row_systems = {first["content"] if first["role"] == "system" else "" for first, *_ in chats}
    shared_systems = [
        system for systems in (row_systems, env_systems) if len(systems) == 1 for system in systems
    ]
    has_examples = bool(chats) and any(message["role"] == "assistant" for message in chats[0])
    schemas = run.report.get("reply_schemas", [])
    return PromptFormat(
        system=shared_systems[0] if shared_systems else "",
        tools=chats[0][0].get("tools") if chats else None,
        schema=schemas[0] if len(schemas) == 1 else None,
        schema_varies=len(schemas) > 1,
        context_varies=has_examples or len(row_systems) > 1 or len(env_systems) > 1,
    )
