"""Talk to a finished run's model, set up as it was in the test."""

from collections.abc import Iterator
from typing import Any

from grpo_course.core.agent import Agent
from grpo_course.core.episodes import Messages, Turn
from grpo_course.core.replies import Reply
from grpo_course.core.schemas import reply_schema
from grpo_course.envs.tool_calls import Tools
from grpo_course.envs.with_tools import MOST_CALLS
from grpo_course.exports.finished import rebuild_env
from grpo_course.storage.reports import load_report
from grpo_course.storage.run_folder import RunFolder
from grpo_course.storage.trajectories import load_trajectories
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import load_function

LEAST_ROOM = 256  # tokens for a reply: a person may ask for more than the task did


class Chat:
    """The run gives the system prompt, the constraint, the tools and how much of the past is shown."""

    def __init__(self, run: RunFolder, system: str | None = None) -> None:
        if not (run.path / "report.json").exists():
            raise CourseError(f"{run.path} has no report yet. Finish the run first.")
        first = load_trajectories(run.path / "episodes" / f"{run.final_policy}.jsonl")[0]
        self.system = first.system if system is None else system
        self.example = first.turns[0].prompt
        self.past: list[Turn] = []
        self.notes = [] if run.profile.history_tokens else ["As in training, it sees one message at a time."]
        self.schema = self._schema(run)
        named = run.record.get("source", {}).get("tools")
        self.tools = Tools(list(map(load_function, named))) if named else None

    def _schema(self, run: RunFolder) -> Any:
        schemas = load_report(run.path).get("reply_schemas", [])
        if len(schemas) > 1:
            self.notes.append("Its replies are held to the action's form, but not to what a state allows.")
            return reply_schema(rebuild_env(run).action_schema)
        if schemas:
            self.notes.append("Its replies are held to the schema that it was trained under.")
        return schemas[0] if schemas else None

    def ask(self, agent: Agent, prompt: str) -> Iterator[tuple[str, Reply]]:
        """Who speaks, and what they say: the model, and any tool that it calls."""
        messages = agent.remember(self.system, prompt, self.past)
        messages = self.tools.offer(messages) if self.tools else messages
        for calls in range(MOST_CALLS + 1):
            reply = self._reply(agent, messages)
            yield "model", reply
            if not self.tools or reply.truncated or calls == MOST_CALLS:
                break
            if not (call := self.tools.parse(reply.text)):
                break
            said, _ = self.tools.answer(reply.text, call)
            messages = [*messages, *said]
            yield "tool", Reply(said[-1]["content"])
        self.past.append(Turn(prompt, reply.text, 0.0, {}, None, (), None))

    def _reply(self, agent: Agent, messages: Messages) -> Reply:
        room = max(LEAST_ROOM, agent.profile.max_reply_tokens)
        held = [self.schema and agent.vocabulary.constraint(self.schema)]
        tokens = agent.engine.generate([agent.encode(messages, room)], room, 0, agent.stop, constraints=held)
        return agent.decode(tokens[0])
