"""The commands that look into a run: `compare`, `replies` and `chat`."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpo_course as course
from grpo_course.cli.options import Add, Print, add_settings
from grpo_course.cli.scoring import agent_of_run
from grpo_course.storage.run_folder import RunFolder
from grpo_course.storage.sampled_replies import load_replies, saved_steps
from grpo_course.support.files import atomic_path, check_picture
from grpo_course.views.groups import group_text, printable


def register(add: Add) -> None:
    parser = add("compare", compare, "set runs side by side: settings, curves and paired test scores")
    about = "a finished run, or a folder from `run --seeds`; the first is the baseline"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=about)
    parser.add_argument(
        "--plot", default="comparison.png", metavar="FILE.png", help="default: comparison.png"
    )

    parser = add("replies", replies, "show the replies that a step sampled, with rewards and advantages")
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--step", type=int, help="default: the latest")

    parser = add("chat", chat, "talk to a run's model, with one message per line of standard input")
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("--system", metavar="TEXT", help="the system prompt, in place of the run's")
    add_settings(parser, "backend")


def compare(args: Any, out: Print) -> int:
    check_picture("--plot", args.plot)
    show_comparison(args.runs, Path(args.plot), args.json, out)
    return 0


def show_comparison(folders: Sequence[str], picture: Path, as_json: bool, out: Print) -> None:
    found = course.compare_runs(folders)
    with atomic_path(picture) as partial:
        course.plot_comparison(found).savefig(partial, format=picture.suffix[1:].lower(), dpi=110)
    out(json.dumps(found) if as_json else f"{course.comparison_text(found)}\nThe figure is {picture}")


def replies(args: Any, out: Print) -> int:
    run = RunFolder(args.run).path
    groups = load_replies(run, args.step)
    steps = saved_steps(run)
    step = args.step or steps[-1]
    texts = [
        f"Step {step} of {steps[-1]}, group {number} of {len(groups)}\n{group_text(group)}"
        for number, group in enumerate(groups, 1)
    ]
    out(json.dumps({"step": step, "groups": groups}) if args.json else "\n\n".join(texts))
    return 0


def chat(args: Any, out: Print) -> int:
    run = RunFolder(args.run)
    agent = agent_of_run(run, run.path / run.final_policy, args)
    from grpo_course.runs.chatting import Chat  # after the model, as Unsloth must be imported first

    talk = Chat(run, args.system)
    print(f"It was tested on prompts such as:\n\n{printable(talk.example)}\n")
    print(*talk.notes, "End a line with \\ to go on to the next, and leave with Ctrl-D.")
    for message in _messages():
        for speaker, said in talk.ask(agent, message):
            text = ("" if speaker == "model" else "Tool: ") + printable(said.text)
            record = {"speaker": speaker, "text": said.text, "cut_off": said.truncated}
            out(json.dumps(record) if args.json else text + (" [cut off]" if said.truncated else ""))
    return 0


def _messages() -> Iterator[str]:
    text = ""
    while True:
        if sys.stdin.isatty():
            print("... " if text else "> ", end="", flush=True)
        line = sys.stdin.buffer.readline()
        text += line.decode("utf-8-sig", "replace").rstrip("\r\n")
        if text.endswith("\\") and line:
            text = text.removesuffix("\\") + "\n"
            continue
        if text.strip():
            yield text
        if not line:
            return
        text = ""
