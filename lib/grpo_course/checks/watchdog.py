"""Notice that a call into a user's code is not coming back, say which it is, and stop it."""

import _thread
import inspect
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from grpo_course.core.env import Env

_NOT_THE_USERS = (
    str(Path(__file__).parents[1]),
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<",
)


class Hung(BaseException):
    """Not an `Exception`, which the code that hangs may well be catching in a loop."""


@contextmanager
def watching(env: Env, patience: float, say: Callable[[str], object]) -> Iterator[None]:
    """Raise `Hung` in a call that lasts `patience` seconds. Outside the main thread it can only be named.

    The call is interrupted as Ctrl-C would, and is not moved to a thread of its own: users' code may
    hold things that belong to one thread, or set alarms.
    """
    thread = threading.get_ident()
    over = threading.Event()
    verdict = list[str]()
    can_stop = threading.current_thread() is threading.main_thread()
    outside = set(_frames(sys._getframe()))
    methods = {
        function.__code__
        for kind in type(env).__mro__
        for name, function in vars(kind).items()
        if inspect.isfunction(function) and name != "map"
    }

    def watch() -> None:
        call = None
        since = 0.0
        told = False
        while not over.wait(min(0.5, patience / 10)):
            own = [
                frame
                for frame in _frames(sys._current_frames().get(thread))
                if frame not in outside
                and (frame.f_code in methods or not frame.f_code.co_filename.startswith(_NOT_THE_USERS))
            ]
            if not own or own[-1] is not call:
                call = own[-1] if own else None
                since = time.monotonic()
                told = False
                continue
            name = own[-1].f_code.co_name
            waited = time.monotonic() - since
            place = f"{Path(own[0].f_code.co_filename).name}, line {own[0].f_lineno}"
            if waited >= patience and can_stop:
                verdict.append(f"`{name}` had not returned after {patience:g} s ({place}).")
                _interrupt(thread)
                return
            if waited >= patience / 6 and not told:
                say(f"Still waiting for `{name}` ({place}).")
                told = True

    def on_interrupt(*_: Any) -> None:
        raise Hung(verdict[0]) if verdict else KeyboardInterrupt

    before = signal.signal(signal.SIGINT, on_interrupt) if can_stop else None
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        try:
            over.set()
            watcher.join()
        finally:
            if can_stop:
                signal.signal(signal.SIGINT, signal.SIG_DFL if before is None else before)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost call outwards."""
    while frame:
        yield frame
        frame = frame.f_back


def _interrupt(thread: int) -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:
        signal.pthread_kill(thread, signal.SIGINT)  # a real signal also ends a sleep or a wait on a socket
