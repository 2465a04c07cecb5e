"""The five services, the ways in which they fail, and a simulator of them."""

from typing import NamedTuple, Protocol

NEEDS: dict[str, tuple[str, ...]] = {  # a service comes after those that it calls
    "database": (),
    "auth": (),
    "analytics": ("database",),
    "payments": ("auth", "database"),
    "notifications": ("payments",),
}
FAMILIES = {  # fix: (the part of a service that it renews, the causes that it cures)
    "restart": ("process", ("crash", "deadlock", "starvation")),
    "memory": ("heap", ("leak", "bloat", "backlog")),
    "config": ("settings", ("timeout", "certificate", "quota")),
    "schema": ("table", ("migration", "rename", "index")),
    "data": ("rows", ("corruption", "duplicates", "gaps")),
}
CURES = {cause: fix for fix, (_, causes) in FAMILIES.items() for cause in causes}
RISKY = ("schema", "data")
BAD_CHANGE = "bad change"  # what a wrong fix leaves behind, until it is rolled back


class Reading(NamedTuple):
    """What a request ran into: a fault of its `own`, a failing service `upstream`, or neither."""

    own: str | None = None
    upstream: str | None = None

    @property
    def healthy(self) -> bool:
        return not (self.own or self.upstream)


class System(Protocol):
    """All that the rules ask of the services, whether simulated or live."""

    def reset(self) -> None: ...

    def inject(self, service: str, cause: str) -> None: ...

    def fix(self, service: str, fix: str) -> bool:
        """Say whether there was anything for this fix to mend. If not, it is now a bad change."""

    def roll_back(self, service: str) -> bool:
        """Say whether there was a bad change to undo."""

    def probe(self, service: str) -> Reading:
        """Send the service a request."""

    def log(self, service: str) -> Reading:
        """What the service logged for its latest request."""


class Simulator:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.faults: frozenset[tuple[str, str]] = frozenset()

    def inject(self, service: str, cause: str) -> None:
        self.faults |= {(service, cause)}

    def fix(self, service: str, fix: str) -> bool:
        cured = self.faults & {(service, cause) for cause in FAMILIES[fix][1]}
        self.faults = self.faults - cured if cured else self.faults | {(service, BAD_CHANGE)}
        return bool(cured)

    def roll_back(self, service: str) -> bool:
        found = (service, BAD_CHANGE) in self.faults
        self.faults -= {(service, BAD_CHANGE)}
        return found

    def probe(self, service: str) -> Reading:
        if own := next((cause for cause in (BAD_CHANGE, *CURES) if (service, cause) in self.faults), None):
            return Reading(own)
        return Reading(upstream=next((name for name in NEEDS[service] if not self.probe(name).healthy), None))

    log = probe
