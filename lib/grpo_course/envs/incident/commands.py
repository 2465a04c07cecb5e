"""The 21 actions: their fields, the phases that offer them, and how a reply is read as one."""

import functools
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from grpo_course.core.env import Action
from grpo_course.core.replies import Parsed, parse_reply
from grpo_course.core.schemas import tightened
from grpo_course.envs.incident.system import CURES, FAMILIES, NEEDS

FIELDS = {
    "classify": ("severity",),
    "route": ("service",),
    "respond": ("message",),
    "escalate": ("service",),
    "request_info": ("topic",),
    "resolve": ("service",),
    "check_monitoring": ("service",),
    "probe_service": ("service",),
    "fetch_logs": ("service",),
    "fetch_user_data": ("user",),
    "check_billing": ("user",),
    "query_kb": ("cause",),
    "check_policy": ("fix",),
    "query_incident_history": ("cause",),
    "follow_runbook_step": ("service", "step"),
    "apply_fix": ("service", "fix"),
    "verify_fix": ("service",),
    "rollback_fix": ("service",),
    "notify_stakeholders": ("service",),
    "write_postmortem": ("service", "cause"),
    "update_kb": ("cause", "fix"),
}
ALWAYS = ("check_monitoring", "respond", "notify_stakeholders", "resolve")
PHASES = {
    "triage": ("classify", "route", "request_info", "fetch_user_data"),
    "investigation": ("fetch_logs", "probe_service", "query_incident_history", "follow_runbook_step"),
    "response": (
        *("apply_fix", "verify_fix", "rollback_fix", "escalate", "fetch_logs"),
        *("query_kb", "query_incident_history", "check_policy", "follow_runbook_step"),
    ),
    "resolution": ("write_postmortem", "update_kb", "check_billing"),
}
ESSENTIAL = (  # enough for full marks on `easy`
    *("classify", "fetch_logs", "apply_fix", "verify_fix", "rollback_fix"),
    *("notify_stakeholders", "write_postmortem", "resolve"),
)
VALUES: dict[str, tuple[Any, ...]] = {
    "service": tuple(NEEDS),
    "cause": tuple(CURES),
    "fix": tuple(FAMILIES),
    "severity": ("low", "high"),
    "topic": ("symptom", "impact"),
    "step": (1, 2, 3),
    "user": (100, 500, 999),
    "message": ("We are on it.",),
}

if TYPE_CHECKING:
    Name = str
    Service = str
    Cause = str
    Fix = str
    Severity = str
    Topic = str
else:
    Name = Literal[tuple(FIELDS)]
    Service = Literal[VALUES["service"]]
    Cause = Literal[VALUES["cause"]]
    Fix = Literal[VALUES["fix"]]
    Severity = Literal[VALUES["severity"]]
    Topic = Literal[VALUES["topic"]]


class Named(Action):
    action: Name


class Command(Named):
    """Every field of every action. FIELDS says which ones an action needs."""

    service: Service | None = None
    cause: Cause | None = None
    fix: Fix | None = None
    severity: Severity | None = None
    topic: Topic | None = None
    step: int | None = Field(None, ge=1, le=3)
    user: int | None = Field(None, ge=100, le=999)
    message: str | None = Field(None, min_length=1, max_length=300)
    summary: str | None = Field(None, max_length=4000)  # a postmortem may tell its story
    part: str = Field("", exclude=True)  # a note: naming the failing part helps a small model to pick the fix


def offered(phase: str) -> tuple[str, ...]:
    return PHASES[phase] + ALWAYS


@functools.cache
def schema_of(names: tuple[str, ...]) -> dict[str, Any]:
    """A JSON Schema for these actions, each with its own fields and no others. Don't change the result."""
    fields: dict[str, Any] = {key: {"enum": list(values)} for key, values in VALUES.items()}
    fields["user"] = {"type": "integer", "minimum": 100, "maximum": 999}
    options = [{"action": {"const": name}} | {key: fields[key] for key in FIELDS[name]} for name in names]
    return tightened({"anyOf": [{"type": "object", "properties": option} for option in options]})


def check_fields(parsed: Parsed) -> Parsed:
    """The schema allows any field with any action. Require the action's own, and set the others to None."""
    if parsed.action is None:
        return parsed
    name = parsed.action["action"]
    wanted = ("action", *FIELDS[name], *(("summary",) if name == "write_postmortem" else ()))
    action = {key: value if key in wanted else None for key, value in parsed.action.items()}
    extra = ("extra_field",) if action != parsed.action else ()
    parsed = Parsed(action, tuple(dict.fromkeys(parsed.problems + extra)))
    if missing := [key for key in FIELDS[name] if action.get(key) is None]:
        return _refused(parsed, "missing_field", f"{name} needs: {', '.join(missing)}")
    return parsed


def read(reply: str, phase: str, parsed: Parsed | None = None) -> tuple[Parsed, dict[str, float]]:
    """The action with only its given fields, if it is on offer, and the four marks for the reply's form.

    `parsed` is what the environment's `parse` made of the reply.
    """
    parsed = parsed or check_fields(parse_reply(reply, Command))
    given = {key: value for key, value in (parsed.action or {}).items() if value is not None}
    # A reply whose fields are wrong still earns the mark for naming an action that is on offer.
    name = (given or parse_reply(reply, Named).action or {}).get("action")
    unclean = {"extra_text", "no_json", "bad_json", "several_objects", "too_long"}
    # A postmortem's own story doesn't count against its length.
    length = len(reply) - len(json.dumps(given.get("summary", "")))
    marks = {
        "json": float(unclean.isdisjoint(parsed.problems)),
        "available": float(name in offered(phase)),
        "fields": float(parsed.action is not None),
        "brevity": min(1.0, max(0.0, (480 - length) / 360)),
    }
    if given and not marks["available"]:
        return _refused(parsed, "unavailable", f"{name} is not on offer in the {phase} phase"), marks
    return replace(parsed, action=given or None), marks


def _refused(parsed: Parsed, problem: str, error: str) -> Parsed:
    return replace(parsed, action=None, problems=(*parsed.problems, problem), error=error)
