"""Commands as one word. The board fills in the fields that would only be copied from it.

In a full command, a fix has to name the right service and the right cure at once. An untrained model seldom
does, so its fixes do harm, and it stops trying them. As a move, each fix is one choice.
"""

from typing import TYPE_CHECKING, Any, Literal

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Action
from grpo_course.envs.incident.board import Board
from grpo_course.envs.incident.commands import VALUES, offered
from grpo_course.envs.incident.policies import Command, HasBoard, command
from grpo_course.envs.incident.system import FAMILIES, RISKY

MOVES: dict[str, tuple[str, dict[str, str]]] = {  # the action, and the fields that the word settles
    "ask": ("request_info", {"topic": "impact"}),
    **{severity: ("classify", {"severity": severity}) for severity in VALUES["severity"]},
    "logs": ("fetch_logs", {}),
    **{fix: ("apply_fix", {"fix": fix}) for fix in FAMILIES},
    "escalate": ("escalate", {}),
    "verify": ("verify_fix", {}),
    "undo": ("rollback_fix", {}),
    "notify": ("notify_stakeholders", {}),
    "answer": ("respond", {}),
    "write": ("write_postmortem", {}),
    **{f"file {fix}": ("update_kb", {"fix": fix}) for fix in FAMILIES},
    "close": ("resolve", {}),
}
SYSTEM = (
    'You run an incident. Reply in JSON, with the word to "do". Ask for the impact, and call it low or high. '
    f"Read the logs. Fix the cause by {', '.join(FAMILIES)}, but escalate before {' or '.join(RISKY)}. "
    "Then verify, and undo a wrong fix. Notify those who are waiting. "
    "At the end notify, answer the user, write the postmortem, file the fix, and close."
)

if TYPE_CHECKING:
    Word = str
else:
    Word = Literal[tuple(MOVES)]


class Move(Action):
    do: Word


def on_offer(board: Board) -> list[str]:
    return [word for word, (name, _) in MOVES.items() if name in offered(board.phase)]


def in_full(word: str, board: Board) -> Command:
    name, fields = MOVES[word]
    return command(name, board, **fields)


def briefly(script: Script) -> Script:
    """The same script, giving the move that stands for each of its commands."""

    def move(env: HasBoard) -> dict[str, Any]:
        given = script(env)
        return {"do": next(word for word in MOVES if in_full(word, env.board) == given)}

    return move


def blind_plans() -> list[list[dict[str, Any]]]:
    """The whole routine, with a bet on the severity, the fix, and how far the logs must be followed."""
    return [
        [{"do": word} for word in (severity, *["logs"] * hops, *["escalate"] * (fix in RISKY), fix, *closing)]
        for severity in VALUES["severity"]
        for hops in (1, 2, 3)
        for fix in FAMILIES
        for closing in [("verify", "notify", "answer", "write", f"file {fix}", "close")]
    ]
