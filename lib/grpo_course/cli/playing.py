"""The `play` command."""

import json
import sys
from dataclasses import asdict
from typing import Any

import grpo_course as course
from grpo_course.cli.options import (
    Add,
    Print,
    add_environment,
    chosen_env,
)


def register(add: Add) -> None:
    parser = add("play", play, "play an episode yourself, with one reply per line of standard input")
    add_environment(parser)
    parser.add_argument("--seed", type=int, default=0, help="which episode (default: 0)")


def play(args: Any, out: Print) -> int:
    env = chosen_env(args)
    episode = course.Episode.start(env, args.seed)
    env = episode.env
    prompt = episode.prompt
    opening = {"prompt": prompt, "reward": 0.0, "valid": True, "error": None, "done": False}
    out(
        json.dumps(opening | {"system": env.system_prompt})
        if args.json
        else f"{env.system_prompt}\n\n{prompt}"
    )
    for line in sys.stdin.buffer:
        step = episode.step(course.Reply(line.decode("utf-8-sig", "replace").rstrip("\r\n")))
        if args.json:
            out(
                json.dumps(
                    asdict(step) | {"valid": step.valid, "score": episode.score() if step.done else None}
                )
            )
        else:
            parts = ", ".join(f"{name} {value:.2f}" for name, value in step.parts.items())
            out(f"  reward {step.reward:.2f} ({step.error or parts})\n{step.prompt}")
        if step.done:
            if not args.json:
                out(f"Score: {episode.score():.3f}")
            return 0
    print("The input ended before the episode did, so there is no score.")
    return 0
