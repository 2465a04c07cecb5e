"""What the course's server and client agree on, beyond OpenEnv's own protocol."""

import ipaddress

PROTOCOL_KEY = "x-grpo-course"  # in the published action schema, which marks a server as ours
PROTOCOL = 1
MOST_BYTES = 2_000_000  # in one message
# The attributes of an environment that its server describes, and its client takes on.
DESCRIBED = (
    "name",
    "task",
    "tasks",
    "system_prompt",
    "reply_tokens",
    "continuation",
    "horizon",
    "recipe",
    "curriculum",
    "themes",
    "penalties",
    "note",
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
