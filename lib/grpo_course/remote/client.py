"""From an address to an environment: wake the server, and find out which kind it is."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from grpo_course.core.env import Env
from grpo_course.remote.foreign import ForeignEnv
from grpo_course.remote.labels import Labels
from grpo_course.remote.links import TOKEN, Address, Dropped, HttpLink, SocketLink
from grpo_course.remote.pool import Pool
from grpo_course.remote.probe import probe
from grpo_course.remote.remote_env import CourseServerEnv
from grpo_course.remote.schema import Spec, resolve
from grpo_course.remote.tools import takes_tools
from grpo_course.remote.wire import PROTOCOL, PROTOCOL_KEY
from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_records
from grpo_course.support.json_text import plain

UNHEARD = 15  # seconds to wait where nothing is listening at all, which is more often a mistake than a nap


def connect(
    address: str,
    task: str | None = None,
    *,
    token: str | None = None,
    connections: int = 8,
    timeout: float = 60,
    tries: int = 8,
    wake: float = 180,
    max_turns: int | None = None,
    reward_range: tuple[float, float] | None = None,
    schema: str | Path | None = None,
    reset_args: Mapping[str, Any] | None = None,
) -> Env:
    """The environment behind an OpenEnv server, or behind HTTP `/reset`, `/step` and `/grade`.

    The last four arguments are for servers that aren't the course's. docs/servers.md explains them all.
    """
    if min(connections, tries, 1 if max_turns is None else max_turns) < 1 or not timeout > 0:
        raise CourseError("connections, tries, max_turns and timeout must all be above 0.")
    if reward_range and not -math.inf < reward_range[0] < reward_range[1] < math.inf:
        raise CourseError(f"A reward range is a low and a higher number, not {reward_range}.")
    arguments = _reset_arguments(task, reset_args or {})
    place = _address(address, timeout, token or os.environ.get(TOKEN))
    with place.http() as client:
        fetch = partial(_fetch, client, place, wake)
        published = fetch("/schema")
        about = {"name": "server", "description": ""} | fetch("/metadata")
        api = fetch("/openapi.json")
    given = read_records(schema, "schema")[0][1] if schema else None
    stateless = "/mcp" in api.get("paths", {}) or (not api and "state" in published)
    if stateless and isinstance(action := published.get("action"), dict):  # OpenEnv
        if action.get(PROTOCOL_KEY) == PROTOCOL:
            if reset_args:
                raise CourseError(f"{place.url} is the course's own server, which takes no reset arguments.")
            pool = Pool(place.url, partial(SocketLink, place), dict, connections, tries)
            return CourseServerEnv(pool, task)
        pool = Pool(place.url, partial(SocketLink, place), Labels().strip, connections, tries)
        spec = action
        root = action
        graded = False
    else:
        spec, root, wrapper = _step_body(api, published)
        pool = Pool(place.url, partial(HttpLink, place, wrapper), Labels().strip, 1, tries)
        graded = True
        if not (given or spec.get("properties")):
            raise CourseError(
                f"{place.url} is not an OpenEnv server, and publishes no schema for /step. If it has /reset, "
                "/step and /grade, give the action's JSON Schema with --schema FILE."
            )
    found = (given, given) if given else (spec, root)
    has_tools = not (given or graded) and takes_tools(spec)
    env = ForeignEnv(pool, about, found, arguments, max_turns, reward_range, graded, has_tools)
    probe(env)
    if env.note:
        print(env.note, file=sys.stderr)
    return env


def _reset_arguments(task: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """All that goes with the seed in a reset."""
    if "seed" in given:
        raise CourseError("`seed` can't be a reset argument: each episode is sent its own.")
    if task and given.get("task", task) != task:
        raise CourseError(f"The task is given twice, as {task!r} and as {given['task']!r}.")
    try:
        arguments = json.loads(json.dumps(dict(given), default=plain, allow_nan=False))
    except (TypeError, ValueError) as failure:
        raise CourseError(f"Reset arguments must fit in JSON: {failure}.") from None
    return arguments | ({"task": task} if task else {})


def _address(text: str, timeout: float, token: str | None) -> Address:
    url = re.sub(r"^ws", "http", text).rstrip("/").removesuffix("/ws")
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and httpx.URL(url)
    except (ValueError, httpx.InvalidURL):
        sound = False
    if not sound or parts.username or parts.query or parts.fragment:
        raise CourseError(f"An address looks like http://127.0.0.1:8000. A token goes in {TOKEN}, not in it.")
    place = Address(url, timeout, token and token.strip())
    if token and not (place.local or parts.scheme == "https"):
        raise CourseError(f"A token would travel unencrypted to {url}. Use https, or unset {TOKEN}.")
    return place


def _fetch(client: httpx.Client, place: Address, wake: float, path: str) -> dict[str, Any]:
    """A JSON object, or {} if the server has no such page. A server that is still starting is waited for."""
    started = time.monotonic()
    told = False
    while True:
        try:
            response = client.get(path)
            if response.status_code not in (500, 501):  # a page that it can't make, not a sign of sleep
                place.check(response.status_code)
            with suppress(ValueError):
                if response.is_success and isinstance(page := response.json(), dict):
                    return page
            return {}
        except (httpx.HTTPError, Dropped) as failure:
            patience = min(wake, UNHEARD) if isinstance(failure, httpx.ConnectError) else wake
            cause = str(failure) or type(failure).__name__
            if "SSL" in cause or time.monotonic() - started >= patience:
                raise CourseError(f"Can't reach {place.url}: {cause}. Is the server running?") from None
            if not told:
                print(f"Waiting up to {patience:g} s for {place.url} to wake ({cause}).", file=sys.stderr)
            told = True
            time.sleep(0.5)


def _step_body(api: Spec, published: Spec) -> tuple[Spec, Spec, str | None]:
    """The action's schema, the document that it refers into, and the key that /step wants it under."""
    body: Any = api
    for key in ("paths", "/step", "post", "requestBody", "content", "application/json", "schema"):
        body = body.get(key, {})
    body = resolve(body, api)
    wrapper = None
    inner = resolve(body.get("properties", {}).get("action", {}), api)
    if inner.get("type") == "object":
        body = inner
        wrapper = "action"
    if not body.get("properties") and isinstance(action := published.get("action"), dict):
        return action, action, wrapper
    return body, api, wrapper
