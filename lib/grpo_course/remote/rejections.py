"""A server raises both for an illegal action and when it is broken. Only the first may cost a turn."""

import sys
from collections.abc import Iterable

from grpo_course.remote.links import Message, Raised, Refused
from grpo_course.remote.pool import Pool, Trail
from grpo_course.support.errors import CourseError


class Control:
    """Tries whether a server still plays anything at all. Every fork of an environment shares one."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.told = False
        self.opening: tuple[Message, ...] = ()  # a reset and an action that it has played

    def remember(self, trail: Trail) -> None:
        self.opening = self.opening or trail.messages[:2]

    def require_health(self, failure: Raised, reset: Message, guesses: Iterable[Message]) -> None:
        """Raise unless the server plays an opening that it has played before, or one of the guesses."""
        known = self.opening
        if known and self._plays(known):
            return
        start = {"type": "reset", "data": reset}
        if any(self._plays((start, {"type": "step", "data": guess})) for guess in guesses):
            return
        if not known:
            raise CourseError(
                f"{failure}\nIt played none of the actions that were guessed from its schema. Give a schema "
                "with each field's range, choices or `examples` with --schema FILE."
            )
        if not (failure.may_pass and self._plays(known, patient=True)):
            raise CourseError(
                f"{failure}\nIt now fails on an action that it had played, so nothing was scored."
            )

    def tell_once(self, failure: Raised) -> None:
        if not self.told:
            print(
                f"{failure}\nIt plays other actions, so such a reply is counted as invalid (`refused`). "
                "A closer --schema FILE would keep it from being sent.",
                file=sys.stderr,
            )
        self.told = True

    def _plays(self, messages: tuple[Message, ...], patient: bool = False) -> bool:
        trail = Trail()
        try:
            for message in messages:
                _, trail = self.pool.request(trail, message, True, patient)
        except (Raised, Refused):
            return False
        self.remember(trail)
        return True
