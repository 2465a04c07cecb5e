"""The `grpo-course` command. Each module declares its own options, and delays its heavy imports."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any, TextIO

from grpo_course.cli import checkups, exporting, inspecting, playing, scoring, serving, training
from grpo_course.cli.options import Print
from grpo_course.support.credentials import redact_message
from grpo_course.support.errors import CourseError


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 1 for a failed audit or check, 2 for a mistake that the user can fix."""
    args = _parser().parse_args(argv)
    args.argv = sys.argv[1:] if argv is None else argv
    try:
        out = partial(_show, sys.stdout)
        with redirect_stdout(sys.stderr):  # whatever a library or an environment prints, results stand alone
            return args.command(args, out)
    except (CourseError, OSError, FloatingPointError) as failure:
        print(f"grpo-course: {redact_message(str(failure), args.argv)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("grpo-course: stopped. A run keeps its finished stages.", file=sys.stderr)
        return 130


def _show(stream: TextIO, text: object) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # a reader such as `head` has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python's last flush would fail too
        raise SystemExit(141) from None  # what a shell reports for SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-course", description="Train a small model with GRPO, and test it."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Callable[[Any, Print], int], about: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(name, help=about, description=about)
        sub.set_defaults(command=command)
        sub.add_argument(
            "--json", action="store_true", help="print JSON, and nothing else, on standard output"
        )
        return sub

    for module in (checkups, playing, scoring, training, inspecting, exporting, serving):
        module.register(add)
    return parser
