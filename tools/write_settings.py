"""Write the tables of settings in docs/reference.md, from their declarations."""

import math
import re
from pathlib import Path
from typing import Any

from grpo_course.settings.declaring import Setting, declared
from grpo_course.settings.groups import GROUPS
from grpo_course.settings.profiles import defaults

PAGE = Path(__file__).parents[1] / "docs/reference.md"
PLACE = re.compile(r"(?s)(?<=write_settings\.py -->\n).*?(?=<!-- end of settings)")
HEADER = "| setting (flag) | default | `warm_start` | `t4` | limits | meaning |\n" + "| --- " * 6 + "|\n"


def shown(value: Any) -> str:
    if isinstance(value, dict):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def row(name: str, own: Setting) -> str:
    others = [defaults("cpu", "warm_start")[name], defaults("t4", "direct")[name]]
    limits = ", ".join(own.choices)
    if own.least is not None:
        limits = f"0 to {own.most}" if math.isfinite(own.most) else "0 or more"
    cells = [
        f"`{name}`" + (f" (`{own.flag}`)" if own.flag else ""),
        shown(own.default),
        *("" if value == own.default else shown(value) for value in others),
        limits,
        own.help + (f" ([more]({own.see}))" if own.see else ""),
    ]
    return f"| {' | '.join(cells)} |\n"


def page() -> str:
    tables = "".join(
        f"\n### {group.__doc__}\n\n{HEADER}" + "".join(row(*pair) for pair in declared(group).items())
        for group in GROUPS
    )
    return PLACE.sub(lambda _: tables + "\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
