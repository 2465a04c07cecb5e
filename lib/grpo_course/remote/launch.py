"""Start a server in a process of its own, from a notebook or a script, and stop it again."""

import json
import subprocess
import sys
import tempfile
import weakref
from typing import Self

from grpo_course.support.errors import CourseError


class Server:
    """`grpo-course serve`, on loopback. It ends with `stop()`, its `with` block, or this process."""

    def __init__(self, env: str, task: str | None = None, port: int = 0, clients: int = 128) -> None:
        command = [
            sys.executable,
            "-m",
            "grpo_course",
            "serve",
            env,
            f"--port={port}",
            f"--clients={clients}",
        ]
        command += ["--json", "--until-input-ends", *(["--task", task] if task else [])]
        with tempfile.TemporaryFile("w+") as errors:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True)
            self.stop = weakref.finalize(self, _end, self.process)
            if not (line := self.process.stdout.readline() if self.process.stdout else ""):
                self.stop()
                errors.seek(0)
                raise CourseError(f"The server did not start. {errors.read()[-1500:].strip()}")
        self.address: str = json.loads(line)["address"]
        self.port = int(self.address.rpartition(":")[2])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _end(process: subprocess.Popen[str]) -> None:
    process.kill()  # it keeps nothing that needs saving
    process.communicate()
