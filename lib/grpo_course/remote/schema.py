"""Turn a server's published JSON Schema into an action schema, with values to explore by."""

import re
from typing import Annotated, Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema, create_model
from referencing import Registry

from grpo_course.core.env import Action
from grpo_course.core.schemas import grid_of, tightened
from grpo_course.support.errors import CourseError

Spec = dict[str, Any]
DEEPEST = 4


def resolve(spec: Spec, root: Spec) -> Spec:
    """Follow a `$ref` within the document."""
    if "$ref" not in spec:
        return spec
    found: Any = root
    for part in spec["$ref"].split("/")[1:]:
        found = found.get(part, {})
    return found | {key: value for key, value in spec.items() if key != "$ref"}


def action_model(spec: Spec, root: Spec) -> type[BaseModel]:
    """A field for each property but OpenEnv's own `metadata`. The real check is by the published schema."""
    fields: dict[str, Any] = {}
    for name, own in spec.get("properties", {}).items():
        if name != "metadata":
            examples = [value for value in examples_of(own, root) if not fault_in(value, own, root)]
            checked = Annotated[
                Any, AfterValidator(_checker(own, root)), WithJsonSchema({"examples": examples})
            ]
            fields[name] = checked, ... if name in spec.get("required", ()) else Field(own.get("default"))
    if not fields:
        raise CourseError(
            "The server's action has no fields that we can find. Give its JSON Schema as a file."
        )
    return create_model("ServerAction", __base__=Action, **fields)


def published_reply(spec: Spec, root: Spec) -> Spec:
    """What constrained decoding holds a reply to. An optional field with no choices or range is left out."""
    fields = {name: own for name, own in spec.get("properties", {}).items() if name != "metadata"}
    needed = {
        name: own
        for name, own in fields.items()
        if name in spec.get("required", ()) or grid_of(resolve(own, root))
    }
    shared = {key: root[key] for key in ("$defs", "definitions", "components") if key in root}
    return tightened({"type": "object", "properties": needed or fields, **shared})


def explain(spec: Spec, root: Spec) -> str:
    """The fields in words, for a system prompt."""

    def one(name: str, own: Spec) -> str:
        own = resolve(own, root)
        kinds = [resolve(option, root) for option in own.get("anyOf", [own])]
        kind = " or ".join(
            "/".join(map(str, k["enum"])) if "enum" in k else str(k.get("type")) for k in kinds
        )
        span = (
            f" from {own['minimum']:g} to {own['maximum']:g}" if {"minimum", "maximum"} <= own.keys() else ""
        )
        return f'"{name}" ({kind}{span}) {own.get("description", "")}'.strip()

    return "; ".join(one(name, own) for name, own in spec.get("properties", {}).items() if name != "metadata")


def fault_in(value: Any, spec: Spec, root: Spec) -> str | None:
    # An empty registry, so that a `$ref` to another address is an error and is never fetched.
    validator = Draft202012Validator(root, registry=Registry()).evolve(schema=spec)
    error = best_match(validator.iter_errors(value))
    return error.message[:200] if error else None


def _checker(spec: Spec, root: Spec) -> Any:
    def check(value: Any) -> Any:
        if fault := fault_in(value, spec, root):
            raise ValueError(fault)
        return value

    return check


def examples_of(spec: Spec, root: Spec, depth: int = 0) -> list[Any]:
    """The schema's own examples or range. Failing those, plain guesses, which at least teach the format."""
    spec = resolve(spec, root)
    if given := spec.get("examples") or grid_of(spec):
        return given
    if depth == DEEPEST:
        return []
    if options := spec.get("anyOf") or spec.get("oneOf"):
        return [value for option in options for value in examples_of(option, root, depth + 1)]
    match spec.get("type"):
        case "integer" | "number":
            least = int(spec.get("minimum") or spec.get("exclusiveMinimum") or 0)
            return [least + n for n in (0, 1, 2, 3, 5, 10)]
        case "string":
            words = re.findall(
                r"[a-z]{2,}", f"{spec.get('default', '')} {spec.get('description', '')}".lower()
            )
            return list(dict.fromkeys([*words[:6], "yes", "no"]))
        case "array":
            items = examples_of(spec.get("items", {}), root, depth + 1)
            return [[], *([item] * max(1, spec.get("minItems", 1)) for item in items)]
        case "object":
            columns = {k: examples_of(own, root, depth + 1) for k, own in spec.get("properties", {}).items()}
            return [{k: values[i % len(values)] for k, values in columns.items() if values} for i in range(4)]
    return [None]
