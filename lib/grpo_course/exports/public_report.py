"""The part of a report that an export carries: metrics and settings, without the user's data or arguments."""

from typing import Any

from grpo_course.core.evaluation import Report

EXCLUDED_FIELDS = ("reply_schemas", "test_messages")
RUN_FIELDS = ("seed", "profile", "minutes", "hardware", "warnings")
# Any other string can quote a prompt, a reply, a path or an argument, so a new field is private by default.
TEXT_FIELDS = {
    *("format", "env", "task", "split", "subject", "score_name", "hardware", "warnings"),
    *("rivals", "standing", "same_as", "not_beaten", "not_run", "constrained"),
    *("name", "recipe", "decoding", "curriculum", "groups", "backend", "precision", "device"),
}


def make_public_report(report: Report) -> Report:
    """Return `report` with its numbers, and only the strings under a key in TEXT_FIELDS."""
    run = report["run"]
    public = {key: value for key, value in report.items() if key not in EXCLUDED_FIELDS}
    public = _remove_text(public | {"run": {key: run[key] for key in RUN_FIELDS if key in run}})
    public["run"]["versions"] = run.get("versions", {})
    public["note"] = run["profile"].get("note", "")
    return public


def _remove_text(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _remove_text(item, name) for name, item in value.items() if _is_public(item, name)}
    if isinstance(value, list):
        return [_remove_text(item, key) for item in value if _is_public(item, key)]
    return value


def _is_public(value: Any, key: str) -> bool:
    return not isinstance(value, str) or key in TEXT_FIELDS
