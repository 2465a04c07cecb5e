"""How the public surface is looked at, both when it is recorded and when it is tested."""

import argparse
import inspect
import json
import random
import runpy
import sys
from unittest import mock

import grpo_course as course
import httpx
from grpo_course.cli import main
from websockets.sync.client import connect

REPLY = '{"hvac_power_level": 0.6, "thermal_charge_rate": 1}'
QUESTIONS = {
    "about": {},
    "preview": {"plan": [REPLY]},
    "parse": {"reply": REPLY},
    "script": {"name": "teacher"},
    "cheat": {"name": "unknown"},
    "constant": {},
    "noisy": {"action": json.loads(REPLY), "noise": 0.5, "dice": random.Random(0).getstate()[1], "count": 1},
    "restate": {"reply": REPLY},
    "self_play": {"seed": 0},
}


def parameters(function):
    """Each parameter as `name KIND`, with ` optional` if it has a default. None if there is no signature."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{p.name} {p.kind.name}{'' if p.default is p.empty else ' optional'}" for p in found]


def instances(folder):
    """Objects as a program comes by them, since many attributes exist only on an instance."""
    env, profile = course.make_env("building"), course.get_profile("dry")
    (trajectory,) = course.collect(env, course.scripted(env, "teacher"), [0])
    episode = course.Episode.start(env, 0)
    return {
        "Agent": course.load_agent(profile),
        "Profile": profile,
        "Trajectory": trajectory,
        "Turn": trajectory.turns[0],
        "BuildingEnv": episode.env,
        "Episode": episode,
        "Step": episode.step(course.Reply(REPLY)),
        "Reply": course.Reply(REPLY),
        "Reward": profile.reward(),
        "Run": course.Run(env, profile, folder),
    }


class _Caught(Exception):
    pass


def parser(program):
    """The parser that a program would use, caught before it reads anything, so that no command runs."""

    def catch(self, *_, **__):
        raise _Caught(self)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", catch), mock.patch("sys.argv", [program]):
        try:
            if program == "grpo-course":
                main([])
            else:
                sys.modules.pop(f"{program}.__main__", None)
                runpy.run_module(program, run_name="__main__")
        except _Caught as caught:
            return caught.args[0]
    raise AssertionError(f"{program} did not call parse_args")


def _keys(prefix, value, depth=3):
    if isinstance(value, dict) and depth:
        for key, inner in value.items():
            yield f"{prefix}.{key}"
            if key != "schema":
                yield from _keys(f"{prefix}.{key}", inner, depth - 1)


def server_facts():
    """A served building's routes, and the fields of its answer to each kind of message."""
    with course.Server("building") as server:
        paths = httpx.get(f"{server.address}/openapi.json", trust_env=False).json()["paths"]
        facts = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
        messages = {"reset": {"type": "reset", "data": {"seed": 0, "task": "comfort"}}}
        for name, arguments in QUESTIONS.items():
            messages[f"ask {name}"] = {"type": "step", "data": {"ask": name, "arguments": arguments}}
        messages |= {"step": {"type": "step", "data": {"reply": REPLY}}, "state": {"type": "state"}}
        with connect(f"ws://127.0.0.1:{server.port}/ws", proxy=None) as socket:
            for name, message in messages.items():
                socket.send(json.dumps(message))
                answer = json.loads(socket.recv(60))
                if answer["type"] != "error":
                    facts += _keys(name, answer["data"])
                elif name in ("ask cheat", "ask self_play"):  # the building has neither, and says so
                    said = answer["data"]["message"]
                    if "Unknown question" not in said and "argument" not in said:
                        facts.append(f"{name} is understood")
    return facts
