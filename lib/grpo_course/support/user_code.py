"""A user's own code: load it by `path/to/file.py:name`, point at its mistakes, and notice edits."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import json
import math
import sys
import sysconfig
import textwrap
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from grpo_course.support.errors import CourseError

_NOT_THEIRS = (
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<frozen",
    "<string>",
)
_IMPORT_TIME = time.time()
_LOADED_SOURCE = "__grpo_course_source__"  # a global of each module that `load_object` executes


def load_object(address: str) -> Any:
    """The file may import its neighbours, as a script can."""
    file, _, name = address.rpartition(":")
    if not file.endswith(".py"):
        raise CourseError(f"{address!r} should have the form path/to/file.py:name.")
    spec = importlib.util.spec_from_file_location(f"grpo_course_user_{Path(file).stem}", file)
    if not Path(file).is_file() or spec is None or spec.loader is None:
        raise CourseError(f"There is no file {file}.")
    if (folder := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.append(folder)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:  # compiled afresh: cached bytecode can miss an edit that was made within the second
        source = module.__dict__[_LOADED_SOURCE] = Path(file).read_bytes()
        exec(compile(source, file, "exec"), module.__dict__)
    except Exception as failure:
        raise CourseError(f"{file} can't be loaded: {describe(failure)}") from failure
    if not hasattr(module, name):
        raise CourseError(f"{file} defines nothing named {name!r}.")
    return getattr(module, name)


def load_function(address: str) -> Any:
    if not callable(function := load_object(address)):
        raise CourseError(f"{address} is not a function.")
    return function


def split_weight(entry: str) -> tuple[str, float]:
    """Read `NAME=WEIGHT`. A weight left out is 1."""
    name, _, text = entry.partition("=")
    with suppress(ValueError):
        if math.isfinite(weight := float(text or 1)):
            return name, weight
    raise CourseError(f"The weight of {name} must be a finite number, not {text!r}.")


def describe(failure: Exception) -> str:
    """An exception from a user's code, with the last line of theirs that it passed through."""
    said = f"{type(failure).__name__}: {failure}"
    frames = their_frames(failure) or traceback.extract_tb(failure.__traceback__)
    if isinstance(failure, SyntaxError) or not frames:
        return said
    return f"{said} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"


def their_frames(failure: Exception) -> list[traceback.FrameSummary]:
    return [f for f in traceback.extract_tb(failure.__traceback__) if not f.filename.startswith(_NOT_THEIRS)]


def blame(failure: Exception, who: str, where: str, function: Any = None, takes: str = "") -> CourseError:
    """The error to raise in place of one from a user's code. `takes` is how `function` is called."""
    if isinstance(failure, CourseError):
        return CourseError(str(failure))
    if isinstance(failure, TypeError) and not their_frames(failure) and hasattr(function, "__code__"):
        place = f"{Path(function.__code__.co_filename).name}, line {function.__code__.co_firstlineno}"
        return CourseError(f"{who} must take {takes} ({place}): {failure}.")
    return CourseError(f"{who} raised {describe(failure)} {where}.")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def code_digest(thing: Any) -> str:
    """Changes when the code of a user's function or class does, but not with its comments or layout.

    That is its whole file, helpers and constants included. In a notebook or the main script, which also hold
    the code that starts the run, it is the function or the class's methods alone. Ours go by name.
    """
    if isinstance(thing, functools.partial):
        return digest([code_digest(thing.func), _simple(thing.args), _simple(thing.keywords.values())])
    thing = getattr(thing, "__func__", thing)  # a bound method
    if not (inspect.isroutine(thing) or inspect.isclass(thing)):
        return digest([code_digest(type(thing)), _simple(getattr(thing, "__dict__", {}).values())])
    captured = _simple(cell.cell_contents for cell in getattr(thing, "__closure__", None) or ())
    module = sys.modules.get(thing.__module__)
    file = getattr(module, "__file__", None) if thing.__module__ != "__main__" else None
    if thing.__module__.startswith("grpo_course.") or (file and file.startswith(_NOT_THEIRS)):
        return digest(thing.__name__)
    parts = vars(thing).values() if inspect.isclass(thing) else [thing]
    functions = list(filter(inspect.isfunction, parts))
    if file and Path(file).is_file():
        if any(_is_stale(function, Path(file)) for function in functions):
            raise CourseError(
                f"{file} was edited after {thing.__name__} was loaded from it, so the old code would run. "
                "Create the environment again, after reloading any imported module, or restart the process."
            )
        return digest([thing.__name__, _normalize_source(Path(file).read_bytes()), captured])
    return digest([thing.__name__, list(map(_source, functions)), captured])


def _normalize_source(source: bytes) -> str:
    return ast.unparse(ast.parse(source))


def _is_stale(function: Any, file: Path) -> bool:
    """Return whether `function` was compiled from code that `file` no longer holds."""
    if Path(function.__code__.co_filename).resolve() != file.resolve():  # a decorator's or a generated one
        return False
    if loaded_source := function.__globals__.get(_LOADED_SOURCE):
        return _normalize_source(loaded_source) != _normalize_source(file.read_bytes())
    # An imported module keeps no source, so compare bytecode. An import hook may have rewritten that, which
    # is why only a file that was modified during this process is compared.
    if file.stat().st_mtime < _IMPORT_TIME:
        return False
    pending = [compile(file.read_bytes(), file, "exec", dont_inherit=True)]
    for code in pending:
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return _describe_code(function.__code__) not in map(_describe_code, pending)


def _describe_code(code: CodeType) -> tuple[Any, ...]:
    """Return what `code` computes, without its line numbers."""
    constants = [_describe_code(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.co_qualname, code.co_code, code.co_names, constants


def _simple(values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, str | int | float)]


def _source(function: Any) -> Any:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda inside a longer statement
        return [function.__code__.co_code.hex(), _simple(function.__code__.co_consts)]
