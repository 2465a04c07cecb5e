"""A program written for release 741ac67 keeps working. Later code may add, but never remove or reorder.

tools/snapshot_release.py made tests/released from that release. Mend the library, never the snapshot.
"""

import json
import re
from importlib import import_module
from pathlib import Path

import grpo_course as course
import nbformat
import pytest
from nbclient import NotebookClient
from released import surface

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/released"
SNAPSHOT = json.loads((RELEASED / "surface.json").read_text(encoding="utf-8"))
LESSONS = sorted((RELEASED / "lessons").glob("*.json"))
MISSING = object()


def broken_calls(old, function):
    """Why a call that suited the `old` parameters might not suit this function."""
    if old is None:
        return
    if (new := surface.parameters(function)) is None:
        yield "can't be called"
        return
    old, new = ([line.split() for line in lines] for lines in (old, new))
    now = {name: (place, kind, optional) for place, (name, kind, *optional) in enumerate(new)}
    for place, (name, kind, *optional) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [own[1] for own in new]:
                yield f"lost *{name}"
        elif name not in now:
            yield f"lost {name}"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"made {name} {now[name][1]}"
        elif kind != "KEYWORD_ONLY" and now[name][0] != place:
            yield f"moved {name}"
        elif optional and not now[name][2]:
            yield f"lost the default of {name}"
    for name, kind, *optional in new:
        if not (optional or kind.startswith("VAR_") or name in [own[0] for own in old]):
            yield f"now needs {name}"


def broken_members(old, thing):
    for name, parameters in old.items():
        if (member := getattr(thing, name, MISSING)) is not MISSING:
            yield from (f"{name} {fault}" for fault in broken_calls(parameters, member))
        elif name not in getattr(thing, "__dataclass_fields__", ()):
            yield f"{name} is gone"


@pytest.mark.parametrize("address", SNAPSHOT["names"])
def test_a_public_name_keeps_its_home_its_parameters_and_its_members(address):
    (module, name), old = address.split(":"), SNAPSHOT["names"][address]
    thing = getattr(import_module(module), name)
    assert module != "grpo_course" or name in course.__all__
    assert getattr(import_module(old["home"]), name) is thing
    assert not [*broken_calls(old["parameters"], thing), *broken_members(old.get("members", {}), thing)]
    assert set(getattr(thing, "__abstractmethods__", ())) <= set(old.get("abstract", ()))


def test_the_objects_that_a_program_is_handed_keep_their_members(tmp_path):
    faults = [
        f"{name}.{fault}"
        for name, thing in surface.instances(tmp_path).items()
        for fault in broken_members(SNAPSHOT["instances"][name], thing)
    ]
    assert not faults


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, None),
        (lambda a: 0, "lost b"),
        (lambda a, c=2, b=1: 0, "moved b"),
        (lambda a, b: 0, "lost the default of b"),
        (lambda a, *, b=1: 0, "made b KEYWORD_ONLY"),
        (lambda a, b=1, *, c: 0, "now needs c"),
    ],
)
def test_the_comparison_allows_only_additions(function, fault):
    assert next(broken_calls(surface.parameters(lambda a, b=1: 0), function), None) == fault


@pytest.mark.parametrize("name", SNAPSHOT["settings"])
def test_a_setting_can_still_be_named(name, monkeypatch):
    value = SNAPSHOT["settings"][name]
    assert getattr(course.get_profile("cpu").but(**{name: value}), name) == value
    monkeypatch.setenv(f"GRPO_COURSE_{name.upper()}", str(value))
    assert getattr(course.get_profile("cpu"), name) == value


@pytest.mark.parametrize("name", SNAPSHOT["tasks"])
def test_an_environment_keeps_its_tasks(name):
    env, old = course.make_env(name), SNAPSHOT["tasks"][name]
    assert env.task == old[0] and set(old) <= set(env.tasks)


@pytest.mark.parametrize("program", SNAPSHOT["command_lines"])
def test_every_command_line_is_still_accepted(program):
    parser, refused = surface.parser(program), []
    for line in SNAPSHOT["command_lines"][program]:
        try:
            parser.parse_args(line.split())
        except SystemExit:
            refused.append(line)
    assert not refused


def test_the_server_keeps_its_routes_its_questions_and_their_fields():
    assert not set(SNAPSHOT["server"]) - set(surface.server_facts())


def comparable(cells):
    """tools/set_repository.py rewrites one line of every lesson, which only Colab reads."""
    return [re.sub(r'(?m)^REPOSITORY = ".*"$', "", cell) for cell in cells]


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)
def test_a_released_lesson_still_runs(lesson, tmp_path, monkeypatch):
    cells = ["".join(lines) for lines in json.loads(lesson.read_text(encoding="utf-8"))]
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        current = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        if comparable(current) == comparable(cells):
            pytest.skip(f"its code cells equal those of notebooks/{path.name}, which is run already")
    monkeypatch.setenv("GRPO_COURSE_PROFILE", "dry")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # as conftest.py does for a dry notebook
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute(cwd=lesson.parent)
