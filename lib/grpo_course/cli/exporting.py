"""The `export` command."""

import json
from dataclasses import asdict
from typing import Any

from grpo_course.cli.options import Add, Print
from grpo_course.support.errors import CourseError


def register(add: Add) -> None:
    parser = add("export", export, "take a run out of the course: as weights, a GGUF file or a TRL script")
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--out", metavar="DIR", help="a new folder, for the model")
    where.add_argument("--script", metavar="FILE.py", help="write the run as a plain TRL script instead")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--merged", action="store_true", help="a whole model instead of an adapter")
    form.add_argument("--gguf", action="store_true", help="a file for llama.cpp and Ollama")
    form.add_argument("--unsloth", action="store_true", help="with --script: load the model with Unsloth")
    about = "how many test replies to compare the exported model's with (default: 12)"
    parser.add_argument("--check", type=int, metavar="N", help=about)
    about = "also upload it to the Hub; a new repository is private"
    parser.add_argument("--push", metavar="OWNER/NAME", help=about)
    about = "with --push: upload even if the repository already exists and is public"
    parser.add_argument("--allow-public", action="store_true", help=about)


def export(args: Any, out: Print) -> int:
    if args.allow_public and not args.push:
        raise CourseError("--allow-public requires --push.")
    if args.script is not None:
        return _script(args, out)
    if args.unsloth:
        raise CourseError("--unsloth goes with --script.")
    if args.check is not None and args.check < 1:
        raise CourseError(f"--check must be at least 1, not {args.check}.")
    from grpo_course.exports import folder as exporting
    from grpo_course.exports.gguf.export import export_gguf
    from grpo_course.exports.hub import push_export

    count = args.check or exporting.CHECKED_TURNS
    check = (
        export_gguf(args.run, args.out, count)
        if args.gguf
        else exporting.export(args.run, args.out, args.merged, count)
    )
    address = push_export(args.out, args.push, args.allow_public) if args.push else None
    said = f"Wrote {args.out}. {check}" + (f" Uploaded to {address}" if address else "")
    out(json.dumps({"folder": args.out, "address": address} | asdict(check)) if args.json else said)
    return 0


def _script(args: Any, out: Print) -> int:
    if odd := [name for name in ("merged", "gguf", "push", "check") if getattr(args, name)]:
        raise CourseError(f"--{odd[0]} is for a model, with --out. A script holds no trained weights.")
    from grpo_course.exports.script.export import export_script

    written = export_script(args.run, args.script, args.unsloth)
    out(json.dumps(asdict(written)) if args.json else str(written))
    return 0
