"""One connection to a server, which holds one episode. A link never reconnects behind its user's back."""

import json
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

import httpx
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from grpo_course.remote.wire import is_loopback
from grpo_course.support.errors import CourseError

Message = dict[str, Any]
TOKEN = "OPENENV_TOKEN"


class Dropped(Exception):
    """The request may or may not have been played. Only a replay can say where the episode stands."""


class Full(Dropped):
    """The server takes no more connections."""


class Crashed(Dropped):
    """HTTP 500, which a passing fault gives, and so does an action that the environment raises on."""


class Refused(CourseError):
    """The server found the action malformed, and did not play it."""


class Raised(CourseError):
    """The environment raised. It may have played part of the action first."""

    def __init__(self, message: str, *, hung_up: bool = False, may_pass: bool = False) -> None:
        super().__init__(message)
        self.hung_up = hung_up
        self.may_pass = may_pass


@dataclass(frozen=True)
class Address:
    url: str
    timeout: float
    token: str | None = field(default=None, repr=False)

    @property
    def local(self) -> bool:
        return is_loopback(urlsplit(self.url).hostname or "")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def http(self) -> httpx.Client:
        return httpx.Client(
            base_url=self.url,
            headers=self.headers,
            timeout=self.timeout,
            verify=ssl.create_default_context() if self.url.startswith("https") else False,
            trust_env=not self.local,  # loopback never goes through a proxy
        )

    def check(self, status: int) -> None:
        """Raise for a status that means "not you" or "not now"."""
        if status in (401, 403):
            raise CourseError(f"{self.url} refused access (HTTP {status}). Put a valid token in {TOKEN}.")
        if status >= 500 or status == 429:
            raise (Crashed if status == 500 else Dropped)(f"HTTP {status}")


class Link(Protocol):
    @property
    def fresh(self) -> bool:
        """Whether the server can be trusted to hold the episode that this link last played."""

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        """Send OpenEnv messages in order, and return the data of each answer."""

    def close(self) -> None: ...


class SocketLink:
    """OpenEnv's `/ws`. Its own client reconnects silently, to a new episode, so we speak it ourselves."""

    fresh = True  # the episode lives exactly as long as the socket
    AHEAD = 8  # messages sent before their answers are read

    def __init__(self, address: Address) -> None:
        self.address = address
        self._open = ExitStack()
        with self._failures():
            self.socket = self._open.enter_context(
                connect(
                    f"ws{address.url.removeprefix('http')}/ws",
                    additional_headers=address.headers,
                    proxy=None if address.local else True,
                    open_timeout=address.timeout,
                    close_timeout=0.2,
                    ping_interval=None,
                    compression=None,
                    max_size=2**26,
                )
            )

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        answers = []
        with self._failures():
            for first in range(0, len(messages), self.AHEAD):
                batch = messages[first : first + self.AHEAD]
                with suppress(ConnectionClosed):  # a full server says so, then hangs up
                    for message in batch:
                        self.socket.send(json.dumps(message))
                answers += [self._data(json.loads(self.socket.recv(self.address.timeout))) for _ in batch]
        return answers

    def close(self) -> None:
        self._open.close()

    def _data(self, answer: Any) -> Message:
        if not (isinstance(answer, dict) and isinstance(data := answer.get("data"), dict)):
            raise Dropped("its answer is not an OpenEnv message")
        if answer.get("type") != "error":
            return data
        said = str(data.get("message"))
        code = data.get("code")
        if code == "CAPACITY_REACHED":
            raise Full(said)
        if code == "VALIDATION_ERROR":
            raise Refused("; ".join(str(error.get("msg")) for error in data.get("errors", [])) or said)
        if code == "SESSION_ERROR" and "serialize unknown type: <class 'ValueError'>" in said:
            # OpenEnv can't put the complaint of an action's own validator into JSON, and hangs up.
            raise Raised(f"The server at {self.address.url} found the action invalid.", hung_up=True)
        if code in ("SESSION_ERROR", "FACTORY_ERROR"):
            raise Dropped(said)
        raise Raised(f"The server at {self.address.url} answered with an error: {said}")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except InvalidStatus as failure:
            self.address.check(failure.response.status_code)
            raise Dropped(f"/ws answered HTTP {failure.response.status_code}") from None
        except (OSError, WebSocketException, json.JSONDecodeError) as failure:
            raise Dropped(str(failure) or type(failure).__name__) from None


class HttpLink:
    """The home-made kind: one episode in all, behind HTTP `/reset`, `/step` and `/grade`."""

    TRUSTED = 0.2  # seconds. HTTP can't show a restart or another user, so after a longer gap we replay.

    def __init__(self, address: Address, wrapper: str | None) -> None:
        self.address = address
        self.wrapper = wrapper
        self.client = address.http()
        self.used = 0.0

    @property
    def fresh(self) -> bool:
        return time.monotonic() - self.used < self.TRUSTED

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        answers = [getattr(self, f"_{message['type']}")(message.get("data")) for message in messages]
        self.used = time.monotonic()
        return answers

    def close(self) -> None:
        self.client.close()

    def _reset(self, data: Message) -> Message:
        query = {name: value for name, value in data.items() if isinstance(value, str | int | float)}
        response = self._request("POST", "/reset", json=data, params=query)
        if response.status_code in (400, 422):
            raise Refused(response.text[:200])
        body = self._json(response)
        return {"observation": body.get("observation", body) if isinstance(body, dict) else body}

    def _step(self, action: Message) -> Message:
        response = self._request("POST", "/step", json={self.wrapper: action} if self.wrapper else action)
        if response.status_code == 422:
            raise Refused(response.text[:200])
        if response.status_code in (
            400,
            409,
        ):  # for an illegal move, but also for an episode that it has lost
            raise Raised(
                f"{self.address.url}/step answered HTTP {response.status_code}: {response.text[:200]}"
            )
        body = self._json(response)
        if not (isinstance(body, dict) and "reward" in body):
            raise CourseError(f"{self.address.url}/step should answer with observation, reward and done.")
        over = any(body.get(key) for key in ("done", "terminated", "truncated"))
        return {"observation": body.get("observation", body), "reward": _figure(body["reward"]), "done": over}

    def _state(self, _: None) -> Message:
        response = self._request("GET", "/grade")
        if response.status_code in (404, 405, 501):
            response = self._request("POST", "/grade", json={})
        return {"score": None if response.status_code == 404 else _figure(self._json(response))}

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.client.request(method, path, **options)
        except httpx.HTTPError as failure:
            raise Dropped(str(failure) or type(failure).__name__) from None
        if response.status_code != 501:
            self.address.check(response.status_code)
        return response

    def _json(self, response: httpx.Response) -> Any:
        with suppress(ValueError):
            if response.is_success:
                return response.json()
        raise CourseError(
            f"{self.address.url} is not an environment that we can play: {response.request.url.path} "
            f"answered HTTP {response.status_code} with {response.text[:100]!r}."
        )


def _figure(value: Any) -> Any:
    """A number, or an object that holds it under one of the usual names."""
    names = ("score", "grade", "value", "total", "reward")
    return next((value[name] for name in names if name in value), value) if isinstance(value, dict) else value
