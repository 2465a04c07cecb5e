"""Run a command again and again, and SIGKILL it each time in the middle of writing the next file named.

Usage: killed_runs.py FILES_AS_JSON ARGUMENT...  Forking after the imports saves repeating them.
"""

import json
import os
import signal
import sys
from pathlib import Path

import grpo_course.runs.run  # noqa: F401
from grpo_course.cli import main


def die_while_writing(target):
    replace = os.replace

    def dying(partial, path):
        if str(path).endswith(target):
            for file in filter(Path.is_file, [Path(partial), *Path(partial).rglob("*")]):
                os.truncate(file, file.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(partial, path)

    os.replace = dying


for target in [*json.loads(sys.argv[1]), None]:
    if not (child := os.fork()):
        if target:
            die_while_writing(target)
        os._exit(main(sys.argv[2:]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == (-signal.SIGKILL if target else 0), (target, status)
