"""Typed Python functions as tools: describe them to a model, read its call, and run it."""

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError, create_model

from grpo_course.core.episodes import Messages
from grpo_course.core.replies import Parsed, find_objects, without_thinking
from grpo_course.support.errors import CourseError

MOST_RESULT = 2000  # characters


class Tools:
    """Each function's name, docstring and annotations are what the model is shown."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.functions = {function.__name__: function for function in functions}
        if len(self.functions) < len(functions):
            raise CourseError("A tool is called by its function's name, so the names must differ.")
        self.arguments = {name: _arguments(function) for name, function in self.functions.items()}
        self.schemas = [{"type": "function", "function": self._describe(name)} for name in self.functions]

    def offer(self, messages: Messages) -> Messages:
        """The same conversation, with the tools on its first message, where the chat template finds them."""
        return [messages[0] | {"tools": self.schemas}, *messages[1:]]

    def parse(self, reply: str) -> Parsed | None:
        """The call in a reply, as `name` and `arguments`, or why it is invalid. None if it tries no call."""
        said = without_thinking(reply)
        calls = [found for found, _, _ in find_objects(said)[0] if "name" in found]
        calls = [call for call in calls if call.keys() & {"arguments", "parameters"}]  # Llama says parameters
        if not calls:
            return (
                Parsed(None, ("bad_call",), "the call is not valid JSON") if "<tool_call>" in said else None
            )
        if len(calls) > 1:
            return Parsed(None, ("several_objects",), "make one call at a time")
        name = calls[0]["name"]
        if not isinstance(name, str) or name not in self.functions:
            return Parsed(None, ("bad_call",), f"the tools are {', '.join(self.functions)}")
        try:
            given = self.arguments[name].model_validate(calls[0].get("arguments", calls[0].get("parameters")))
        except ValidationError as failure:
            error = failure.errors()[0]
            where = ".".join(map(str, error["loc"])) or "arguments"
            return Parsed(None, ("bad_call",), f"{where}: {error['msg'].lower()}")
        return Parsed({"name": name, "arguments": given.model_dump(mode="json", exclude_unset=True)})

    def answer(self, reply: str, parsed: Parsed) -> tuple[Messages, bool]:
        """As `run`, for what `parse` found in a reply. A bad call is answered with its error."""
        if parsed.action is not None:
            return self.run(parsed.action, reply)
        told = {"role": "user", "content": f"Error: {parsed.error}."}
        return [{"role": "assistant", "content": reply}, told], False

    def run(self, call: dict[str, Any], reply: str = "") -> tuple[Messages, bool]:
        """The call and its result as two messages, and whether the tool raised. The model is told if so."""
        given = self.arguments[call["name"]].model_validate(call["arguments"])
        try:
            result = self.functions[call["name"]](**dict(given))
            said = result if isinstance(result, str) else json.dumps(result, default=str)
            raised = False
        except Exception as failure:  # as in TRL: a bad argument is the model's mistake to learn from
            said = f"Error: {type(failure).__name__}: {failure}"
            raised = True
        if len(said) > MOST_RESULT:
            said = f"{said[:MOST_RESULT]} (cut off)"
        return call_messages(call, said, reply), raised

    def _describe(self, name: str) -> dict[str, Any]:
        schema = self.arguments[name].model_json_schema()
        for part in (schema, *schema["properties"].values()):  # titles only repeat names, and cost tokens
            part.pop("title", None)
        schema.pop("additionalProperties")
        return {"name": name, "description": inspect.getdoc(self.functions[name]) or "", "parameters": schema}


def call_messages(call: dict[str, Any], result: str, reply: str = "") -> Messages:
    """Words that the reply put before its `<tool_call>` stay in the chat, but its thinking does not."""
    before, tag, _ = without_thinking(reply).partition("<tool_call>")
    words = before.strip() if tag else ""
    asked = {"role": "assistant", "content": words, "tool_calls": [{"type": "function", "function": call}]}
    return [asked, {"role": "tool", "name": call["name"], "content": result}]


def _arguments(function: Callable[..., Any]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not by_name:
            raise CourseError(
                f"The tool {function.__name__} needs a name and a type for its argument {name}."
            )
        fields[name] = (
            parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
    try:
        config = ConfigDict(extra="forbid", allow_inf_nan=False)
        return create_model(function.__name__, __config__=config, **fields)
    except PydanticUserError as failure:
        cause = str(failure).splitlines()[0]
        raise CourseError(
            f"The tool {function.__name__} takes something that JSON can't hold: {cause}"
        ) from None
