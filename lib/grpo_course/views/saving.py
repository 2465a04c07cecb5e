"""A hook for Jupyter's server, which start.py names. It imports nothing, as the server loads it."""

from typing import Any

VIEW = "application/vnd.jupyter.widget-view+json"


def keep_still_forms(model: dict[str, Any], **_: Any) -> None:
    """Save a widget as its still form alone. A live one dies with its kernel, and reopens as an error."""
    if model["type"] == "notebook":
        for cell in model["content"]["cells"]:
            for output in cell.get("outputs", []):
                if "text/html" in output.get("data", {}):
                    output["data"].pop(VIEW, None)
