"""A tool (MCP) server publishes only "call some tool". Its list of tools says which there are."""

import random
from typing import Any, Self

from grpo_course.remote.links import Message, Raised, Refused
from grpo_course.remote.pool import Pool, Trail
from grpo_course.remote.schema import Spec, examples_of, explain, fault_in
from grpo_course.support.errors import CourseError


def takes_tools(action: Spec) -> bool:
    """OpenEnv's `CallToolAction`, or its bare `Action`, under which it accepts the same."""
    fields = action.get("properties", {}).keys() - {"metadata", "type"}
    return fields == {"tool_name", "arguments"} or not fields


class Tools:
    def __init__(self, listed: list[Message]) -> None:
        self.inputs: dict[str, Spec] = {tool["name"]: tool.get("input_schema") or {} for tool in listed}
        self.purposes = {tool["name"]: " ".join((tool.get("description") or "").split()) for tool in listed}
        self.guesses = {name: examples_of(own | {"type": "object"}, own) for name, own in self.inputs.items()}

    @classmethod
    def listed_by(cls, pool: Pool, trail: Trail) -> Self:
        try:
            answer, _ = pool.request(trail, {"type": "step", "data": {"type": "list_tools"}}, moves=True)
        except (Raised, Refused) as failure:
            raise CourseError(f"{pool.name} lists no tools, so give --schema FILE. {failure}") from None
        if not (listed := (answer.get("observation") or {}).get("tools")):
            raise CourseError(
                f"{pool.name} lists no tools. Give its action's JSON Schema with --schema FILE."
            )
        return cls(listed)

    @property
    def schema(self) -> Spec:
        guesses = [guess for own in self.guesses.values() for guess in own]
        return {
            "properties": {
                "tool_name": {"type": "string", "enum": list(self.inputs)},
                "arguments": {"type": "object", "default": {}, "examples": guesses},
            },
            "required": ["tool_name"],
        }

    @property
    def most_arguments(self) -> int:
        return max(len(own.get("properties", {})) for own in self.inputs.values())

    def sample(self, rng: random.Random) -> dict[str, Any]:
        name = rng.choice(list(self.inputs))
        return {"tool_name": name, "arguments": rng.choice(self.guesses[name])}

    def fault(self, call: dict[str, Any]) -> str | None:
        """What is wrong with a call's arguments, for the tool that it names."""
        own = self.inputs[call["tool_name"]]
        return fault_in(call["arguments"], own, own)

    def __str__(self) -> str:
        return "The tools:" + "".join(
            f"\n{name}: {self.purposes[name]} Arguments: {explain(own, own) or 'none'}."
            for name, own in self.inputs.items()
        )
