"""Reach any state of any episode on a server that can't fork: replay it, and check what comes back."""

import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from grpo_course.remote.links import Crashed, Dropped, Full, Link, Message, Raised, Refused
from grpo_course.support.errors import CourseError

LONGEST_WAIT = 10.0
_POOLS: "weakref.WeakSet[Pool]" = weakref.WeakSet()  # every one in this process


class Diverged(CourseError):
    """A replay showed something else than it did the first time."""


@dataclass(frozen=True)
class Trail:
    """The messages that lead to a state, from its reset on, and what each of them showed."""

    messages: tuple[Message, ...] = ()
    shown: tuple[Message, ...] = ()

    def then(self, message: Message, shown: Message) -> "Trail":
        return Trail((*self.messages, message), (*self.shown, shown))


class Pool:
    """Connections, each left at the state that it last played, so that most requests need no replay."""

    def __init__(
        self,
        name: str,
        open_link: Callable[[], Link],
        strip_labels: Callable[[Message], Message],
        size: int,
        tries: int,
    ) -> None:
        """`strip_labels` leaves of an answer only what must be the same in a replay."""
        self.name = name
        self.open_link = open_link
        self.strip_labels = strip_labels
        self.size = size
        self.tries = tries
        self.requests = 0
        self.retries = 0
        self.replayable = True
        self._idle: list[tuple[Link, Trail]] = []  # the least recently used is first
        self._busy = 0
        self._changed = threading.Condition()
        # A socket's own thread keeps it open, so it would hold its place on the server for ever.
        weakref.finalize(self, _close_all, self._idle)
        _POOLS.add(self)

    def request(
        self, trail: Trail, message: Message, moves: bool, patient: bool = True
    ) -> tuple[Message, Trail]:
        """Send `message` from the end of `trail`. A failure is retried by replay, and then raised.

        Unless `patient`, HTTP 500 in answer to the message itself is `Raised` at once.
        """
        failures = 0
        while True:
            try:
                return self._attempt(trail, message, moves, patient)
            except Dropped as failure:
                if isinstance(failure, Full) and not (self._busy or self._idle) and self._make_room():
                    continue
                with self._changed:
                    if isinstance(failure, Full) and (held := self._busy + len(self._idle)):
                        self.size = held  # make do with the connections that it did allow
                        continue
                    self.close()  # they have probably gone the same way
                    failures = failures + 1
                    self.retries = self.retries + 1
                if failures >= self.tries or (trail.messages and not self.replayable):
                    raise CourseError(
                        f"The server at {self.name} failed {failures} times in a row ({failure}). Nothing "
                        "was scored from that. Once it is back, run this again: a run resumes where it was."
                    ) from None
                if failures == 2:
                    print(f"{self.name} is not answering ({failure}). Trying again.", file=sys.stderr)
                time.sleep(min(LONGEST_WAIT, 2 ** (failures - 1) / 2 - 0.5))

    def close(self) -> None:
        with self._changed:
            idle = list(self._idle)
            self._idle[:] = []
            self._changed.notify_all()
        _close_all(idle)

    def _make_room(self) -> bool:
        """Close what other pools hold idle on this server. They replay if they are ever used again.

        When a cell is run again, the environment that it made before is alive until the new one exists.
        """
        others = [pool for pool in list(_POOLS) if pool.name == self.name and pool._idle]
        for pool in others:
            pool.close()
        time.sleep(0.1 if others else 0)  # the server frees a place just after its socket closes
        return bool(others)

    def _attempt(self, trail: Trail, message: Message, moves: bool, patient: bool) -> tuple[Message, Trail]:
        (link, known) = self._lease(trail)
        kept = None
        try:
            link = link or self.open_link()
            try:
                replayed = link.exchange(trail.messages[known:]) if known < len(trail.messages) else []
            except Raised as failure:  # not the fault of `message`, so it must not pass for that
                raise CourseError(str(failure)) from None
            except Refused as refusal:
                raise Diverged(
                    f"On a replay, {self.name} refused an action that it had taken: {refusal}"
                ) from None
            for turn, again in enumerate(replayed, known):
                if (now := self.strip_labels(again)) != trail.shown[turn]:
                    raise Diverged(
                        f"{self.name} ignores seeds, or keeps other hidden chance: in a replay, "
                        f"turn {turn} differs in {', '.join(differences(now, trail.shown[turn]))}. "
                        "GRPO must play each reply from the very state that its prompt showed."
                    )
            try:
                (answer,) = link.exchange([message])
            except Refused:
                kept = trail
                raise
            except (Raised, Crashed) as failure:
                if isinstance(failure, Crashed) and patient:
                    raise
                if not (isinstance(failure, Raised) and failure.hung_up):
                    # The state may be half changed, so start from a reset wherever a replay is possible.
                    kept = Trail() if self.replayable else trail
                if isinstance(failure, Crashed):
                    raise Raised(f"The server at {self.name} answered {failure}.", may_pass=True) from None
                raise
            kept = trail.then(message, self.strip_labels(answer)) if moves else trail
            return answer, kept
        finally:
            if link and not kept:
                link.close()
            with self._changed:
                self._busy -= 1
                self.requests += len(trail.messages) - known + 1
                self._idle += [(link, kept)] if link and kept else []
                self._changed.notify_all()

    def _lease(self, trail: Trail) -> tuple[Link | None, int]:
        """The link that is furthest along `trail`, and how far. Else room for a new one, or the stalest."""

        def along(link: Link, at: Trail) -> int:
            trusted = link.fresh or not self.replayable
            return len(at.messages) if trusted and trail.messages[: len(at.messages)] == at.messages else 0

        with self._changed:
            self._changed.wait_for(lambda: self._idle or self._busy < self.size)
            known = [along(*entry) for entry in self._idle]
            room = self._busy + len(self._idle) < self.size
            self._busy += 1
            if room and not any(known):
                return None, 0
            return self._idle.pop(known.index(max(known)))[0], max(known)


def _close_all(idle: list[tuple[Link, Trail]]) -> None:
    for link, _ in idle:
        link.close()


def differences(first: Message, second: Message) -> list[str]:
    """The names of the fields that differ, looking inside `observation`."""
    if isinstance(a := first.get("observation"), dict) and isinstance(b := second.get("observation"), dict):
        first = first | {"observation": None} | a
        second = second | {"observation": None} | b
    return [name for name in first | second if first.get(name) != second.get(name)]
