"""Source files that an export carries, so that it runs where neither the course nor the run's folder is."""

import ast
import inspect
from pathlib import Path
from types import ModuleType

from grpo_course.core.replies import without_thinking

REQUIRE = "def require(module: str, extra: str) -> Any:\n    return __import__(module)"
STAND_INS = {
    "from grpo_course.support.errors import CourseError": "CourseError = ValueError",
    "from grpo_course.support.extras import require": REQUIRE,
    "from grpo_course.core.replies import without_thinking": inspect.getsource(without_thinking),
}


def standalone(module: ModuleType) -> str:
    """The code of one of the course's modules, with what it imports from the others written in."""
    code = inspect.getsource(module)
    for line, stand_in in STAND_INS.items():
        code = code.replace(line, stand_in)
    return code


def imported_names(file: Path) -> set[str]:
    """The top-level name of each module that a file imports."""
    names = set[str]()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def neighbours(file: Path) -> list[Path]:
    """The Python files in a user's folder that this one imports, directly or through each other."""
    found = [file]
    for each in found:  # it grows as it is read
        for name in sorted(imported_names(each)):
            near = [file.parent / f"{name}.py", *sorted((file.parent / name).rglob("*.py"))]
            found += [path for path in near if path.is_file() and path not in found]
    return found[1:]
