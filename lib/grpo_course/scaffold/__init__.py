"""`grpo-course new`: a working environment, its test, and the files that OpenEnv deploys."""

import keyword
import re
import shutil
from pathlib import Path

from grpo_course.support.errors import CourseError
from grpo_course.support.files import atomic_path

TEMPLATE = Path(__file__).parent / "template"
LIBRARY = Path(__file__).parents[1]
# All that a server imports. A copy travels with the environment, so its image needs no torch.
VENDORED = (
    *("support/__init__", "support/caching", "support/errors", "support/json_text"),
    *("support/old_paths", "support/torch_memory", "support/user_code"),
    *("core/__init__", "core/capabilities", "core/env", "core/replies", "core/schemas", "core/splits"),
    *(
        "core/episodes",
        "core/policies",
        "core/constant_search",
        "core/abstentions",
        "core/forks",
        "core/loops",
    ),
    *("remote/__init__", "remote/guard", "remote/served", "remote/server", "remote/wire"),
)


def write_environment(folder: str | Path) -> str:
    """Fill a new folder, whose name becomes the environment's. Returns what to pass as ENV."""
    folder = Path(folder)
    name = folder.name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name):
        raise CourseError(f"Name it as a Python package, such as help_desk, not {folder.name!r}.")
    if folder.exists():
        raise CourseError(f"{folder} already exists. Choose a new folder.")
    title = name.title().replace("_", "") + "Env"
    with atomic_path(folder) as partial:
        shutil.copytree(TEMPLATE, partial, ignore=shutil.ignore_patterns("__pycache__"))
        for file in filter(Path.is_file, partial.rglob("*")):
            text = file.read_text(encoding="utf-8").replace("env_name", name).replace("EnvTitle", title)
            file.write_text(text, encoding="utf-8", newline="\n")
        for path in ["__init__.py", "__init__.pyi", *(f"{module}.py" for module in VENDORED)]:
            copy = partial / "server/vendor/grpo_course" / path
            copy.parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(LIBRARY / path, copy)
    return f"{folder / 'environment.py'}:{title}"
