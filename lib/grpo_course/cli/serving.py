"""The commands `new` and `serve`."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpo_course.cli.options import (
    Add,
    Print,
    add_environment,
    chosen_env,
)
from grpo_course.scaffold import write_environment


def register(add: Add) -> None:
    parser = add("new", new, "write a working environment, its test and its OpenEnv files")
    parser.add_argument("folder", metavar="DIR", help="a new folder, such as help_desk")

    parser = add("serve", serve, "serve an environment over OpenEnv, with no authentication")
    add_environment(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine reaches"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any that is free")
    parser.add_argument(
        "--clients", type=int, default=128, help="the most connections at once (default: 128)"
    )
    parser.add_argument(
        "--idle-seconds", type=float, default=900, help="close a silent one after this (default: 900)"
    )
    parser.add_argument("--until-input-ends", action="store_true", help="stop when standard input closes")


def new(args: Any, out: Print) -> int:
    name = write_environment(args.folder)
    said = (
        f"Wrote {args.folder}. Next:\n  grpo-course check {name}\n  grpo-course run {name} --out runs/first"
    )
    out(json.dumps({"env": name}) if args.json else said)
    return 0


def serve(args: Any, out: Print) -> int:
    env = chosen_env(args)
    with _hidden("gradio"):  # OpenEnv loads it for a page that is not served, which doubles the start-up
        from grpo_course.remote.server import make_app, run_server

    def ready(address: str) -> None:
        out(
            json.dumps({"address": address})
            if args.json
            else f"Serving {env.name} at {address}. Ctrl-C stops it."
        )

    if args.until_input_ends:
        threading.Thread(target=_end_with_input, daemon=True).start()
    run_server(make_app(env, args.clients, args.idle_seconds), args.host, args.port, ready)
    return 0


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Importing the package fails meanwhile, unless it is loaded already."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]


def _end_with_input() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(0)
