"""A step's sampled replies as text."""

import re
from collections.abc import Mapping
from typing import Any


def printable(text: str) -> str:
    """A model can write a terminal's control codes, so they are shown and not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def group_text(group: Mapping[str, Any]) -> str:
    lines = [group["prompt"], "", "advantage  reward  times  reply"]
    for reply in group["replies"]:
        said = reply["text"].replace("\n", "\\n") + (" [cut off]" if reply["cut_off"] else "")
        lines.append(f"{reply['advantage']:+9.2f}{reply['reward']:8.3f}{reply['count']:7}  {said}")
    return printable("\n".join(lines))
