"""What an action's schema allows: the JSON Schema that a reply is held to, and values to sample from."""

import functools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product, zip_longest
from operator import itemgetter
from typing import Any

from pydantic import BaseModel

from grpo_course.support.errors import CourseError

Schema = dict[str, Any]
NESTED = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
GRID_STEPS = 10
LARGEST = 10**15
FEW_INTEGERS = 100
MAX_DEPTH = 5  # of references, which may be recursive
NARROWED = "legal in this state"  # a mark in the schema itself, so that it also reaches a server's clients


@functools.cache
def reply_schema(action: type[BaseModel]) -> Schema:
    """Notes (`exclude=True`) are left out, as they are no part of the action. Don't change the result."""
    return tightened(action.model_json_schema(mode="serialization"))


def tightened(schema: Any) -> Any:
    """The same actions, each with one way to write it, and with real numbers cut down to a few.

    Every field is written, in order, and no other. A real number with both bounds becomes its `examples` or
    an even grid: digit by digit, a model could go on for ever, and would never try one value twice.
    """
    if isinstance(schema, list):
        return [tightened(option) for option in schema]
    if not isinstance(schema, dict):
        return schema
    if values := _few_values(schema):
        return {"enum": values}
    if schema.get("type") == "number" and "enum" not in schema:  # without bounds, it could be 9e999
        schema = {"minimum": -LARGEST, "maximum": LARGEST} | schema
    result = {key: tightened(value) if key in NESTED else value for key, value in schema.items()}
    for table in ("properties", "$defs"):
        if table in schema:
            result[table] = {k: tightened(v) for k, v in schema[table].items() if not _is_computed(v)}
    if result.get("properties"):
        result |= {"required": list(result["properties"]), "additionalProperties": False}
    return result


def _is_computed(field: Any) -> bool:
    return isinstance(field, dict) and bool(field.get("readOnly"))


def _few_values(schema: Schema) -> list[Any]:
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    if low is None or high is None or {"enum", "multipleOf"} & {*schema}:
        return []
    if schema.get("type") == "integer" and high - low <= FEW_INTEGERS:  # as a range, it would allow -0 too
        first = math.ceil(low) if "minimum" in schema else math.floor(low) + 1
        return list(range(first, math.floor(high) + 1 if "maximum" in schema else math.ceil(high)))
    if schema.get("type") != "number":
        return []
    if len(schema.get("examples", [])) > 1:
        return schema["examples"]
    grid = [round(low + (high - low) * step / GRID_STEPS, 6) for step in range(GRID_STEPS + 1)]
    return grid["minimum" not in schema : len(grid) - ("maximum" not in schema)]


def narrow(schema: Mapping[str, Any] | None, **choices: Iterable[Any]) -> Schema:
    """A copy of a reply's schema in which some fields may take only the given values.

    For `Env.reply_schema`: `return narrow(super().reply_schema(), cell=self.free_cells)`.
    """
    fields = dict(schema.get("properties", {})) if schema else {}
    for name, values in choices.items():
        if name not in fields:
            raise CourseError(f"The action has no field {name!r} to narrow. It has: {', '.join(fields)}.")
        fields[name] = {"enum": list(values), "$comment": NARROWED}
        if not fields[name]["enum"]:
            raise CourseError(f"No value is left for {name!r}. End the episode when no action is legal.")
    return {**(schema or {}), "properties": fields}


def one_of_each(field: str, entries: Sequence[Schema]) -> Schema:
    """The schema of a reply whose only field is a list, with exactly one item for each entry, in order.

    A free list can spell one action in many ways, and spreading the odds over those explores nothing.
    """
    items = {
        "type": "array",
        "prefixItems": list(entries),
        "minItems": len(entries),
        "maxItems": len(entries),
    }
    return tightened({"type": "object", "properties": {field: items}})


def made_legal(action: Any, schema: Schema | None, choose: Callable[[list[Any]], Any] = itemgetter(0)) -> Any:
    """Replace each value that `narrow` has ruled out, by default with the first that it allows.

    The model is held to the legal choices, so the baselines get the same help. A text is left as it is.
    """
    if isinstance(action, dict) and schema:
        for name, field in schema.get("properties", {}).items():
            narrowed = isinstance(field, dict) and field.get("$comment") == NARROWED
            if narrowed and action.get(name) not in field["enum"]:
                action = action | {name: choose(field["enum"])}
    return action


@functools.cache
def field_values(schema: type[BaseModel], fine: bool = False) -> dict[str, list[Any]]:
    """Legal values for each field: its examples, or a grid over its range. `fine` asks for both."""
    values = {}
    for name, spec in schema.model_json_schema(mode="serialization")["properties"].items():
        spec = (
            schema.model_json_schema()["$defs"][spec["$ref"].split("/")[-1]] | spec
            if "$ref" in spec
            else spec
        )
        grid = grid_of(spec, 20 if fine else 10)
        examples = spec.get("examples", [])
        values[name] = grid + [v for v in examples if v not in grid] if fine else examples or grid
        if not values[name]:
            raise CourseError(f"Can't sample the field {name!r}: give it `examples`, or both `ge` and `le`.")
    return values


def grid_of(spec: Mapping[str, Any], points: int = 10) -> list[Any]:
    """The choices that a field's JSON Schema lists, or even steps over its range. Empty if it has neither."""
    if "minimum" in spec and "maximum" in spec:
        low = spec["minimum"]
        high = spec["maximum"]
        digits = None if spec.get("type") == "integer" else 6
        return sorted({round(low + (high - low) * i / points, digits) for i in range(points + 1)})
    if "const" in spec:
        return [spec["const"]]
    return list(spec.get("enum", [False, True] if spec.get("type") == "boolean" else []))


def enumerate_values(schema: Any, limit: int, root: Schema | None = None, depth: int = 0) -> list[Any]:
    """Return up to `limit` values for any JSON Schema, with every branch of a union among the first.

    Free text gets a placeholder, so a value may break a `pattern`, as it may a validator.
    """
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return [] if depth > MAX_DEPTH else [None]
    root = root or schema

    def enumerate_child(child: Any, increment: int = 0) -> list[Any]:
        return enumerate_values(child, limit, root, depth + increment)

    def combine(children: Iterable[Any]) -> list[Sequence[Any]]:
        columns = list(map(enumerate_child, children))
        if math.prod(map(len, columns)) <= limit:
            return list(product(*columns))
        rng = random.Random(0)
        diagonal = [[column[i % len(column)] for column in columns] for i in range(max(map(len, columns)))]
        return [*diagonal, *([rng.choice(column) for column in columns] for _ in range(limit))]

    if "$ref" in schema:
        return enumerate_child(root.get("$defs", {}).get(schema["$ref"].split("/")[-1]), 1)
    values: list[Any]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        rows = zip_longest(*map(enumerate_child, branches), fillvalue=...)
        values = [value for row in rows for value in row if value is not ...]
    elif schema.get("type") == "object" or "properties" in schema:
        fields = schema.get("properties", {})
        values = [dict(zip(fields, row, strict=True)) for row in combine(fields.values())]
    elif "prefixItems" in schema:
        values = list(map(list, combine(schema["prefixItems"])))
    elif schema.get("type") == "array":
        length = schema.get("minItems", 0)
        values = [[item] * max(1, length) for item in enumerate_child(schema.get("items"))]
        values = values if length else [[], *values]
    elif listed := schema.get("examples") or grid_of(schema):
        values = list(listed)
    elif schema.get("type") in ("integer", "number"):
        values = [schema.get("minimum", 0), schema.get("maximum", schema.get("exclusiveMinimum", 0) + 1)]
    else:
        values = ["x" * schema.get("minLength", 1) if schema.get("type") == "string" else None]
    return values[:limit]
