"""The five services as local processes: start them, talk to them, and always stop them."""

import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPException
from typing import Any, Self

from grpo_course.envs.incident import service as program
from grpo_course.envs.incident.system import NEEDS, Reading
from grpo_course.support.errors import CourseError

START_SECONDS = 30


class Sandbox:
    """A `System` of live services, on loopback and free ports. Use it in a `with` block."""

    def __init__(self) -> None:
        self.processes: dict[str, Any] = {}
        self.ports: dict[str, int] = {}
        self._token = secrets.token_hex()  # nothing else on this machine can steer them

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        for name in NEEDS:
            # In a session of its own, so that Ctrl-C reaches only us, and we stop it.
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-I", "-S", program.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,
            )
        for name, process in self.processes.items():
            (timer := threading.Timer(START_SECONDS, process.kill)).start()
            try:
                with suppress(OSError):  # if it has died, its output says why
                    process.stdin.write(f"{self._token}\n".encode())
                if not (said := process.stdout.readline()).strip().isdigit():
                    last = (said + process.stdout.read()).decode(errors="replace").strip().rpartition("\n")[2]
                    raise CourseError(
                        f"The sandbox's {name} service did not start: {last or 'it gave no port'}"
                    )
            finally:
                timer.cancel()
            self.ports[name] = int(said)
            self._call(name, "connect", **{need: self.ports[need] for need in NEEDS[name]})

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
            process.stdin.close()
            process.stdout.close()

    def _call(self, name: str, path: str, **fields: Any) -> dict[str, Any]:
        try:
            if self.processes[name].poll() is None:
                return program.call(self.ports[name], path, fields, self._token)
            cause = "it is not running"
        except (OSError, HTTPException, ValueError) as failure:
            cause = str(failure)
        if stopped := [other for other, process in self.processes.items() if process.poll() is not None]:
            cause = f"{', '.join(stopped)} stopped"
        raise CourseError(f"The sandbox failed, asking {name} ({cause}). No score was made from it.")

    def reset(self) -> None:
        for name in NEEDS:
            self._call(name, "reset")

    def inject(self, service: str, cause: str) -> None:
        self._call(service, "inject", cause=cause)

    def fix(self, service: str, fix: str) -> bool:
        return self._call(service, "fix", fix=fix)["mended"]

    def roll_back(self, service: str) -> bool:
        return self._call(service, "roll_back")["undone"]

    def probe(self, service: str) -> Reading:
        return Reading(**self._call(service, "work"))

    def log(self, service: str) -> Reading:
        return Reading(**self._call(service, "log"))
