"""One live service of the sandbox: a small HTTP server that can really break, on the standard library.

It prints its port, and runs until its standard input closes, so it can't outlive whoever started it.
"""

import json
import os
import queue
import sqlite3
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from typing import Any

HOST = "127.0.0.1"
MEMORY_LIMIT = 2**20  # bytes, for each of the heap, the cache and the queue
ROWS = 20


def call(port: int, path: str, body: dict[str, Any], token: str) -> dict[str, Any]:
    """Send a service a request. This goes straight to loopback, whatever proxy is set."""
    with closing(HTTPConnection(HOST, port, timeout=10)) as connection:
        connection.request("POST", f"/{path}", json.dumps(body), {"Authorization": token})
        response = connection.getresponse()
        if response.status not in (200, 503):
            raise HTTPException(f"status {response.status}")
        return json.load(response)


class Service:
    """Five parts, each with a method that renews it. A request needs them all, and the services upstream."""

    def __init__(self, token: str) -> None:
        self.token = token
        self.upstream = dict[str, int]()
        self.reset()

    def reset(self) -> None:
        self.changed = False
        self.logged = list[dict[str, Any]]()
        self.db = sqlite3.connect(":memory:")
        self.db.execute("CREATE TABLE records (id, value, checksum)")
        for renew in (self.restart, self.memory, self.config, self.schema, self.data):
            renew()

    def restart(self) -> None:
        if hasattr(self, "worker"):
            self.stop_worker()
        self.stop = threading.Event()
        self.lock = threading.Lock()
        self.connections = queue.Queue[int]()
        self.worker = threading.Thread(target=self.stop.wait, daemon=True)
        self.worker.start()
        self.connections.put(1)

    def stop_worker(self) -> None:
        self.stop.set()
        self.worker.join()

    def memory(self) -> None:
        self.held = {"leak": bytearray(), "bloat": bytearray(), "backlog": bytearray()}

    def config(self) -> None:
        self.settings = {"timeout": 5, "certificate": 365, "quota": 1000}  # seconds, days left, requests

    def schema(self) -> None:
        columns = [row[1] for row in self.db.execute("PRAGMA table_info(records)")]
        if "value" not in columns:
            self.db.execute("ALTER TABLE records RENAME COLUMN val TO value")
        if "region" not in columns:
            self.db.execute("ALTER TABLE records ADD COLUMN region")
        self.db.execute("CREATE INDEX IF NOT EXISTS by_id ON records (id)")

    def data(self) -> None:
        width = len(self.db.execute("PRAGMA table_info(records)").fetchall())
        rows = [(n, f"row {n}", zlib.crc32(f"row {n}".encode()), "eu")[:width] for n in range(ROWS)]
        self.db.execute("DELETE FROM records")
        self.db.executemany(f"INSERT INTO records VALUES ({', '.join('?' * width)})", rows)

    def inject(self, cause: str) -> None:
        statements = {
            "migration": "ALTER TABLE records DROP COLUMN region",
            "rename": "ALTER TABLE records RENAME COLUMN value TO val",
            "index": "DROP INDEX by_id",
            "corruption": "UPDATE records SET checksum = 0 WHERE id = 3",
            "duplicates": "INSERT INTO records SELECT * FROM records WHERE id = 5",
            "gaps": "DELETE FROM records WHERE id = 7",
        }
        deeds: dict[str, Callable[[], object]] = {
            "crash": self.stop_worker,
            "deadlock": self.lock.acquire,
            "starvation": self.connections.get,
        }
        if cause in [found for _, found in self.troubles()]:
            return
        if cause in self.held:
            self.held[cause].extend(bytes(2 * MEMORY_LIMIT))
        elif cause in self.settings:
            self.settings[cause] = 0
        elif cause in statements:
            self.db.execute(statements[cause])
        else:
            deeds[cause]()

    def troubles(self) -> Iterator[tuple[str, str]]:
        """Try each part as it is, and yield the part and cause of each failure. No fault is remembered."""
        stuck = {
            "crash": not self.worker.is_alive(),
            "deadlock": self.lock.locked(),
            "starvation": self.connections.empty(),
        }
        yield from (("restart", cause) for cause, failed in stuck.items() if failed)
        yield from (("memory", cause) for cause, held in self.held.items() if len(held) > MEMORY_LIMIT)
        yield from (("config", cause) for cause, value in self.settings.items() if value <= 0)
        for cause, clause in (
            ("migration", "region FROM records"),
            ("rename", "value FROM records"),
            ("index", "id FROM records INDEXED BY by_id WHERE id = 1"),
        ):
            try:
                self.db.execute(f"SELECT {clause}").fetchall()
            except sqlite3.OperationalError:
                yield "schema", cause
        rows = self.db.execute("SELECT * FROM records").fetchall()
        ids = {row[0] for row in rows}
        unsound = {
            "corruption": any(zlib.crc32(row[1].encode()) != row[2] for row in rows),
            "duplicates": len(ids) < len(rows),
            "gaps": len(ids) < ROWS,
        }
        yield from (("data", cause) for cause, failed in unsound.items() if failed)

    def work(self) -> dict[str, Any]:
        own = "bad change" if self.changed else next((cause for _, cause in self.troubles()), None)
        failing = (n for n, port in self.upstream.items() if any(call(port, "work", {}, self.token).values()))
        self.logged.append({"own": own, "upstream": None if own else next(failing, None)})
        return self.logged[-1]

    def fix(self, fix: str) -> dict[str, Any]:
        before = len(list(self.troubles()))
        getattr(self, fix)()
        mended = len(list(self.troubles())) < before
        self.changed |= not mended
        return {"mended": mended}

    def roll_back(self) -> dict[str, Any]:
        undone = self.changed
        self.changed = False
        return {"undone": undone}

    def log(self) -> dict[str, Any]:
        return self.logged[-1]

    def connect(self, **ports: int) -> None:
        self.upstream = ports


def serve(token: str) -> None:
    service = Service(token)
    routes = ("work", "log", "fix", "roll_back", "inject", "reset", "connect")

    class Handler(BaseHTTPRequestHandler):
        timeout = 2

        def do_POST(self) -> None:
            if self.headers["Authorization"] != token or self.path[1:] not in routes:
                return self.send_error(403)
            fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = getattr(service, self.path[1:])(**fields) or {}
            self.send_response(503 if self.path == "/work" and any(answer.values()) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_: Any) -> None:
            pass

    def leave_with_parent() -> None:
        sys.stdin.read()
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    with TCPServer((HOST, 0), Handler) as server:
        print(server.server_address[1], flush=True)
        server.serve_forever()


if __name__ == "__main__":
    serve(sys.stdin.readline().strip())
