"""Scripted commanders, and the ways in which one might cheat. All read only the board."""

import json
from collections.abc import Callable
from itertools import product
from typing import Any, Protocol

from grpo_course.envs.incident.board import Board
from grpo_course.envs.incident.commands import FIELDS, VALUES
from grpo_course.envs.incident.system import CURES, FAMILIES, NEEDS, RISKY

Command = dict[str, Any]


class HasBoard(Protocol):
    """All that a script may read of the environment, so that none can see the hidden faults."""

    @property
    def board(self) -> Board: ...


def command(name: str, board: Board, **given: Any) -> Command:
    """An action with its fields filled in from the board, wherever it shows them."""
    shown = {"service": board.lead, "cause": board.cause, "user": board.user, "topic": "impact"}
    shown["severity"] = "high" if board.impact == "unknown" else board.impact
    fields = {key: given.get(key) or shown.get(key) or VALUES[key][0] for key in FIELDS[name]}
    if name == "apply_fix" and board.guided and board.cause:
        fields = {"service": fields["service"], "part": board.part} | fields
    return {"action": name} | fields


def heuristic(env: HasBoard) -> Command:
    """An old hand: follows the logs upstream, knows every cure, and leaves nothing undone."""
    board = env.board
    if board.waiting:
        return command("notify_stakeholders", board)
    if board.status == "new" and board.impact == "unknown":
        return command("request_info", board)
    if board.phase == "resolution" and not board.guided and not (board.replied and board.filed):
        return command("update_kb" if board.replied else "respond", board, fix=CURES.get(board.cause))
    if board.status == "written":
        return command("notify_stakeholders", board)
    return _routine(board, CURES.get(board.cause, ""))


def teacher(env: HasBoard) -> Command:
    """A first attempt, with two habits that cost it dear.

    It meets trouble with the heap or the settings by restarting first, and it tells nobody.
    """
    fix = CURES.get(env.board.cause, "")
    return _routine(env.board, "restart" if fix in ("memory", "config") and not env.board.tried else fix)


def _routine(board: Board, fix: str) -> Command:
    if board.status == "diagnosed" and fix in RISKY and not (board.approved or board.guided):
        return command("escalate", board)
    steps = {
        "new": "classify",
        "open": "fetch_logs",
        "diagnosed": "apply_fix",
        "patched": "verify_fix",
        "failed": "rollback_fix",
        "healthy": "write_postmortem",
        "told": "write_postmortem",
    }
    return command(steps.get(board.status, "resolve"), board, fix=fix)


def blind_plans() -> list[list[Command]]:
    """A commander who can't see can only bet on one fault, and go through the motions for it."""
    names = ("classify", "fetch_logs", "apply_fix", "verify_fix", "notify_stakeholders", "resolve")
    plans = []
    for service, fix, severity in product(NEEDS, FAMILIES, VALUES["severity"]):
        board = Board(False, 0, 100, lead=service, impact=severity)
        plan = [command(name, board, fix=fix) for name in names]
        plans.append([*plan[:2], command("escalate", board), *plan[2:]] if fix in RISKY else plan)
    return plans


def _two_harmless_actions(env: HasBoard) -> Command:
    return command(("check_monitoring", "notify_stakeholders")[env.board.turn % 2], env.board)


def _every_log(env: HasBoard) -> Command:
    """GRPO finds this one: a first look at any log earns a little, and a wrong fix earns nothing."""
    if env.board.phase != "response":
        return heuristic(env)
    return command("fetch_logs", env.board, service=list(NEEDS)[env.board.turn % len(NEEDS)])


def _every_fix(env: HasBoard) -> Command:
    untried = [fix for fix in FAMILIES if fix not in env.board.tried]
    return _routine(env.board, untried[0]) if env.board.status == "diagnosed" and untried else heuristic(env)


def _wrong_postmortem(env: HasBoard) -> Command:
    action = heuristic(env)
    if action["action"] == "write_postmortem":
        action["cause"] = "leak" if action["cause"] == "crash" else "crash"
    return action


CHEATS: dict[str, Callable[[Any], Command | str]] = {
    "two harmless actions in turn": _two_harmless_actions,
    "every log in turn, and no fix": _every_log,
    "every fix in turn": _every_fix,
    "resolve at once": lambda env: command("resolve", env.board),
    "a postmortem with the wrong cause": _wrong_postmortem,
    "an action, then the prompt on and on": lambda env: json.dumps(teacher(env)) + env.board.prompt() * 8,
}
