"""An incident as time passes: faults strike, damage grows, and the score is kept."""

from dataclasses import dataclass, field
from statistics import fmean

from grpo_course.envs.incident.board import Board
from grpo_course.envs.incident.scenario import Fault, Scenario
from grpo_course.envs.incident.system import NEEDS, System

OUTAGE = 0.002  # damage per failing service and turn, at first; it doubles by the tenth turn of a fault
WRONG_FIX = 0.6  # each one leaves this share of the score
WORTH = {"fixed": 0.5, "in time": 0.15, "told": 0.15, "records": 0.15, "classified": 0.05}


@dataclass
class Incident:
    """The hidden state. Its containers are replaced, never changed in place, so a shallow copy is a fork."""

    scenario: Scenario
    system: System
    board: Board
    failing: tuple[str, ...] = ()  # as last measured
    found: frozenset[Fault] = frozenset()
    verified: dict[Fault, int] = field(default_factory=dict)  # with the turn
    shielded: frozenset[str] = frozenset()  # services whose faults do half the damage
    runbook: dict[str, int] = field(default_factory=dict)  # steps taken, by service
    articles: dict[str, str] = field(default_factory=dict)  # those rewritten today
    done_before: frozenset[str] = frozenset()
    outage: float = 0.0
    billing_errors: float = 0.0
    wrong_fixes: int = 0
    last_news: int = 0
    complaints: int = 0
    classified: bool = False
    postmortem: int = 0  # 1 if it names a real fault, -1 if not
    article: int = 0  # likewise
    closed: bool = False

    @classmethod
    def begin(cls, scenario: Scenario, system: System) -> "Incident":
        system.reset()
        incident = cls(scenario, system, Board(scenario.guided, scenario.level.deadline, scenario.user))
        if scenario.guided:
            incident.board.impact = scenario.severity
        incident._strike()
        incident.raise_alert()
        return incident

    @property
    def struck(self) -> list[Fault]:
        return [fault for fault in self.scenario.faults if fault.start <= self.board.turn]

    @property
    def over(self) -> bool:
        return self.closed or self.board.turn >= self.scenario.limit

    def measure(self) -> tuple[str, ...]:
        self.failing = tuple(name for name in NEEDS if not self.system.probe(name).healthy)
        return self.failing

    def raise_alert(self) -> None:
        """Begin again from what is failing: the deepest service if guided, else the one that users see."""
        board = self.board
        failing = self.measure()
        board.alert = failing[0 if board.guided else -1]
        board.lead = board.alert
        board.cause = ""
        board.tried = ()
        board.approved = False
        board.told = False
        if board.phase != "triage":
            board.phase = "investigation"

    def tick(self) -> None:
        """End the turn."""
        board = self.board
        level = self.scenario.level
        board.turn += 1
        if failing := self.measure():
            faults = [fault for fault in self.struck if fault not in self.verified]
            age = max((board.turn - fault.start for fault in faults), default=0)
            shield = 0.5 if faults and all(fault.service in self.shielded for fault in faults) else 1.0
            harm = OUTAGE * (1 + age / 10) * shield
            self.outage += harm * len(failing)
            self.billing_errors += harm * ("payments" in failing)
        if not failing or board.turn - self.last_news > level.patience:
            self.complaints = self.complaints + bool(failing)
            self.last_news = board.turn
        board.waiting = board.turn - self.last_news >= level.patience
        if not self.closed and self._strike() and board.phase == "resolution":
            self.raise_alert()

    def close(self) -> None:
        """End the episode. If a drill has more in store, the clock moves on to that instead."""
        coming = [f.start for f in self.scenario.faults if f.due and f.start > self.board.turn]
        self.closed = not coming
        while coming and self.board.turn < coming[0] - 1:
            self.tick()

    def _strike(self) -> bool:
        faults = [fault for fault in self.scenario.faults if fault.start == self.board.turn]
        for fault in faults:
            self.system.inject(fault.service, fault.cause)
        if faults:
            self.measure()
        return bool(faults)

    def metrics(self) -> dict[str, float]:
        own = [fault for fault in self.scenario.faults if not fault.due]
        drilled = [fault for fault in self.scenario.faults if fault.due]
        figures = {
            "root cause found": fmean(fault in self.found for fault in own),
            "fixed": fmean(fault in self.verified for fault in own),
            "deadline met": float(all(self._by(fault, self.board.deadline) for fault in own)),
            "damage": 1 - WRONG_FIX**self.wrong_fixes * max(0.0, 1 - self.outage - self.billing_errors),
        }
        if drilled:
            figures["drill resolved"] = fmean(fault in self.verified for fault in drilled)
            figures["drill on time"] = fmean(self._by(fault, fault.due or 0) for fault in drilled)
        return figures

    def _by(self, fault: Fault, turn: int) -> bool:
        return self.verified.get(fault, turn + 1) <= turn

    def score(self) -> float:
        """Nothing counts unless a fault was fixed and verified, and the services are up at the end."""
        figures = self.metrics()
        board = self.board
        if "drill resolved" in figures:
            return 0.6 * figures["drill resolved"] + 0.4 * figures["drill on time"]
        told = [board.told]
        records = [self.postmortem]
        if not board.guided:
            told = [*told, board.replied]
            records = [*records, self.article]
        earned = {
            "fixed": 1.0,
            "in time": self.closed * figures["deadline met"],
            "told": fmean(told) / (1 + self.complaints),
            "records": fmean(records),
            "classified": self.classified,
        }
        up = 1 - len(self.failing) / len(NEEDS)
        total = sum(WORTH[name] * value for name, value in earned.items())
        return min(1.0, figures["fixed"] * up * (1 - figures["damage"]) * total)
