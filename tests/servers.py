"""Servers on loopback, each in a thread of the test's own process."""

import json
import threading
import time
from contextlib import contextmanager

from grpo_course.remote.server import listen, make_server
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as open_socket


@contextmanager
def running(app, **settings):
    sock, address = listen("127.0.0.1", 0)
    server = make_server(app, log_level="critical", **settings)
    thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield address
    finally:
        server.should_exit = True
        thread.join()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def dial(address):
    return open_socket(f"ws{address[4:]}/ws", proxy=None, max_size=None)


def say(link, kind, **data):
    link.send(json.dumps({"type": kind, "data": data} if data else {"type": kind}))
    return json.loads(link.recv(30))


def has_room(address):
    try:
        with dial(address) as link:
            return say(link, "reset", seed=0)["type"] == "observation"
    except ConnectionClosed:
        return False
