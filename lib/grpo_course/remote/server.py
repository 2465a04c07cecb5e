"""Put an environment on a port."""

import functools
import socket
from collections.abc import Callable
from typing import Any

from grpo_course.core.env import Env
from grpo_course.remote.wire import is_loopback
from grpo_course.support.errors import CourseError

try:
    import uvicorn
    from openenv.core.env_server import ConcurrencyConfig, create_fastapi_app
except ImportError:
    raise CourseError("Serving needs OpenEnv. Install it with `pip install openenv==0.10.0`.") from None

from grpo_course.remote.guard import Guard
from grpo_course.remote.served import Move, Served, Sight, Standing

PATIENCE = 300  # seconds to wait for a ping's answer. A client may be busy generating for minutes.


def make_app(env: Env, clients: int = 128, idle_seconds: float = 900) -> Any:
    """An ASGI app with OpenEnv's routes. A connection that says nothing for `idle_seconds` is closed."""
    if env.live or env.retries is not None:
        raise CourseError(f"{env.name} is live or already behind a server, so it can't be served.")
    if clients < 1 or not idle_seconds > 0:
        raise CourseError("The number of clients and the idle time must both be above 0.")
    for_task = functools.cache(lambda task: env if task is None else env.for_task(task))
    limits = ConcurrencyConfig(max_concurrent_envs=clients, session_timeout=idle_seconds)
    app = create_fastapi_app(
        functools.partial(Served, for_task), Move, Sight, None, limits, env.name, Standing, mode="simulation"
    )
    app.add_middleware(Guard, idle_seconds=idle_seconds)
    return app


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket and its address. Port 0 takes any that is free."""
    try:
        sock = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as failure:
        raise CourseError(f"Can't listen on {host}, port {port}: {failure}. Choose another.") from None
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a run of small answers waits 40 ms
    return sock, f"http://{f'[{host}]' if ':' in host else host}:{sock.getsockname()[1]}"


def exposure(host: str) -> str | None:
    if is_loopback(host):
        return None
    return f"Warning: this server has no authentication, and anyone who can reach {host or 'it'} can use it."


def make_server(app: Any, **changes: Any) -> uvicorn.Server:
    settings: dict[str, Any] = {
        "log_level": "warning",
        "ws_ping_timeout": PATIENCE,
        "ws_per_message_deflate": False,
    }
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=2, **settings | changes))


def run_server(app: Any, host: str, port: int, on_ready: Callable[[str], object]) -> None:
    """Serve until interrupted."""
    if warning := exposure(host):
        print(warning, flush=True)
    sock, address = listen(host, port)
    on_ready(address)
    make_server(app).run([sock])
