"""What stands between the network and OpenEnv's routes: limits on size, form and idleness."""

import asyncio
import json
from typing import Any

from starlette.responses import JSONResponse

from grpo_course.remote.wire import MOST_BYTES


class Guard:
    """ASGI middleware. A bad message gets an error and leaves the episode as it was."""

    def __init__(self, app: Any, idle_seconds: float) -> None:
        self.app = app
        self.idle_seconds = idle_seconds

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            return await self.app(scope, lambda: self._next_message(receive, send), send)
        headers = dict(scope.get("headers", ()))
        if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > MOST_BYTES:
            refusal = {"detail": f"Send a Content-Length of at most {MOST_BYTES:,} bytes."}
            return await JSONResponse(refusal, 413)(scope, receive, send)
        await self.app(scope, receive, send)

    async def _next_message(self, receive: Any, send: Any) -> dict[str, Any]:
        while True:
            try:
                async with asyncio.timeout(self.idle_seconds):
                    event = await receive()
            except TimeoutError:
                await send({"type": "websocket.close", "code": 1001, "reason": "idle for too long"})
                return {"type": "websocket.disconnect", "code": 1001}
            if event["type"] != "websocket.receive" or not (fault := _fault(event.get("text"))):
                return event
            error = {"type": "error", "data": {"message": fault, "code": "INVALID_JSON"}}
            await send({"type": "websocket.send", "text": json.dumps(error)})


def _fault(text: str | None) -> str | None:
    if text is None:
        return "Send JSON as text, not as bytes."
    if len(text) > MOST_BYTES:
        return f"The message is too large: the limit is {MOST_BYTES:,} characters."
    try:
        return None if isinstance(json.loads(text), dict) else "A message must be a JSON object."
    except (ValueError, RecursionError) as failure:
        return f"Invalid JSON: {failure}"
