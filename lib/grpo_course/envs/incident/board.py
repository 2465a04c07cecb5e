"""What the commander knows, and the words that the model reads it in."""

from dataclasses import dataclass

from grpo_course.envs.incident.commands import ALWAYS, ESSENTIAL, FIELDS, PHASES
from grpo_course.envs.incident.system import CURES, FAMILIES

KEPT_NOTES = 3


@dataclass
class Board:
    """Everything in the prompt, and all that a script may read. It stands in for the episode's history."""

    guided: bool
    deadline: int
    user: int
    turn: int = 0
    phase: str = "triage"
    alert: str = ""
    impact: str = "unknown"
    lead: str = ""  # the service that the evidence points to
    cause: str = ""  # what its logs blame
    progress: str = "diagnosed"  # in the response phase: then patched, and perhaps failed
    tried: tuple[str, ...] = ()
    approved: bool = False
    waiting: bool = False  # stakeholders are about to lose patience
    told: bool = False
    written: bool = False
    replied: bool = False
    filed: bool = False
    notes: tuple[str, ...] = ()

    @property
    def part(self) -> str:
        return FAMILIES[CURES[self.cause]][0]

    @property
    def status(self) -> str:
        if self.phase == "resolution":
            return ("healthy", "told", "written", "done")[self.told + 2 * self.written]
        return {"triage": "new", "investigation": "open", "response": self.progress}[self.phase]

    def note(self, text: str) -> None:
        self.notes = (*(note for note in self.notes if note != text), text)[-KEPT_NOTES:]

    def prompt(self) -> str:
        """Short, since every token is paid for at every step. The word that matters most comes last."""
        lines = [
            f"{self.phase}, turn {self.turn + 1}, due {self.deadline}",
            f"alert {self.alert}, impact {self.impact}",
        ]
        if not self.guided:
            flags = ("approved", "waiting", "replied", "filed")
            lines.append(", ".join([f"user {self.user}", *(flag for flag in flags if getattr(self, flag))]))
        if self.cause:
            lines.append(f"{self.lead} logs: {self.cause}" + (f" in {self.part}" if self.guided else ""))
        elif self.lead != self.alert:
            lines.append(f"suspect {self.lead}")
        if self.tried:
            lines.append(f"tried {', '.join(self.tried)}")
        return "\n".join([*lines, *self.notes, f"status {self.status}"])


def system_prompt(guided: bool) -> str:
    """The guided task lists only the actions that it needs. The others work there too."""
    lines = ['You run an incident. Reply in JSON, with "action" and its fields.']
    for phase, names in (PHASES | {"always": ALWAYS}).items():
        shown = [f"{n}({', '.join(FIELDS[n])})" for n in names if not guided or n in ESSENTIAL]
        lines.append(f"{phase}: {', '.join(shown)}")
    lines.append(f"Fixes: {', '.join(FAMILIES)}. A wrong one does damage.")
    if not guided:
        lines.append(
            "payments needs auth and database, analytics needs database, notifications needs payments. "
            "severity is low or high, topic is symptom or impact, and step is 1 to 3. "
            "schema and data fixes need logs, then approval: escalate. Warnings and old advice can mislead. "
            "Notify stakeholders who are waiting. Before you resolve, notify them, respond to the user, "
            "write the postmortem and update the knowledge base."
        )
    return "\n".join(lines)
