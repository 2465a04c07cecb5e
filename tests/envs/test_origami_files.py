"""Reading, folding and writing .fold files.

Set FOLD_EXAMPLES to a folder of public files to check those too: see docs/origami.md.
"""

import json
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from grpo_course import CourseError
from grpo_course.envs.origami import OrigamiEnv, check, fold, read_fold, to_pattern, write_fold
from grpo_course.envs.origami.__main__ import main
from grpo_course.envs.origami.sheet import Crease, Sheet
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

miura = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/origami.py"))["miura"]
SQUARE = Sheet(4, 4)
HALF = SQUARE.complete([SQUARE.crease("vertical", 1, 180)])  # the crease is edge 6, from vertex 4 to vertex 5


@pytest.fixture
def read(tmp_path):
    def read(fields, encoding="utf-8"):
        (path := tmp_path / "pattern.fold").write_text(json.dumps(fields), encoding=encoding)
        return read_fold(path)

    return read


def moved(fields, change):
    return fields | {"vertices_coords": change(np.array(fields["vertices_coords"], float)).tolist()}


def relabelled(fields, old, new):
    return fields | {
        "edges_assignment": [new if kind in old else kind for kind in fields["edges_assignment"]]
    }


def twist():
    """A square twist whose every vertex passes: with all its pleats alike, its layers run in a circle."""
    inner, creases = [(2, 2), (5, 2), (5, 5), (2, 5)], []
    for n, (a, b) in enumerate([((0, 3), (1, 0)), ((4, 0), (7, 1)), ((7, 4), (6, 7)), ((3, 7), (0, 6))]):
        here = inner[n]
        creases += [Crease(here, inner[(n + 1) % 4], 180), Crease(here, a, -180), Crease(here, b, 180)]
    return Sheet(7, 7).complete(creases)


def tilt(points):
    return np.c_[points, np.zeros(len(points))] @ Rotation.from_rotvec([0.3, 0.5, 1]).as_matrix()


def turn(points):
    return points @ Rotation.from_rotvec([0, 0, 0.4]).as_matrix()[:2, :2]


SAVED_AS = {
    "as it is": lambda f: f,
    "tiny": lambda f: moved(f, lambda p: turn(p) * 1e-9),
    "huge and far away": lambda f: moved(f, lambda p: turn(p) * 1e6 - 3e9),
    "three decimals": lambda f: moved(f, lambda p: (turn(p) / np.ptp(p)).round(3)),
    "whole pixels": lambda f: moved(f, lambda p: (turn(p) * 1000 / np.ptp(p)).round()),
    "single precision": lambda f: moved(f, lambda p: turn(p).astype(np.float32)),
    "z of zero": lambda f: moved(f, lambda p: np.c_[p, np.zeros(len(p))]),
    "y of zero": lambda f: moved(f, lambda p: np.insert(p, 1, 0, axis=1)),
    "tilted and rounded": lambda f: moved(f, lambda p: tilt(p).round(4)),
    "unassigned creases": lambda f: relabelled(f, "MV", "U"),
    "unassigned boundary": lambda f: relabelled(f, "B", "U"),
    "no assignments": lambda f: {key: value for key, value in f.items() if key != "edges_assignment"},
    "null angles": lambda f: f | {"edges_foldAngle": [None] * len(f["edges_vertices"])},
    "unknown keys": lambda f: f | {"tool:layers": [{"a": None}], "faces_vertices": [[0, 1, 2]]},
    "a stray vertex": lambda f: f | {"vertices_coords": [*f["vertices_coords"], [-1e4, 0]]},
    "labelled as folded": lambda f: f | {"frame_classes": ["foldedForm"]},
    "in a frame": lambda f: {"file_spec": 1.1, "file_frames": [f]},
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_a_tool_saved_it(read, form):
    result = check(read(SAVED_AS[form](miura(4)), "utf-8-sig"))
    assert (result["faces"], result["locally_flat_foldable"]) == (16, True)
    assert result["closure_error"] < 0.02


@pytest.mark.parametrize("letter", "FUJ")
def test_a_line_that_does_not_fold_adds_faces_and_no_fault(read, letter):
    fields = SQUARE.complete([SQUARE.crease("vertical", 1, 180), Crease((0, 0), (4, 4), 0)])
    result = check(read(relabelled(fields, "F", letter)))
    assert (result["faces"], result["locally_flat_foldable"]) == (4, True) and result["closure_error"] < 1e-9
    assert result["unassigned_edges_read_as"] == ("lines" if letter == "U" else None)


def test_a_hole_is_no_face():
    hole = [(2, 1), (3, 1), (3, 2), (2, 2)]
    fields = SQUARE.complete(
        [SQUARE.crease("vertical", 1, 90), *map(Crease, hole, [*hole[1:], hole[0]], [0] * 4)]
    )
    pattern = to_pattern(relabelled(fields, "F", "B"))
    assert sorted(face.area for face in pattern.faces) == [4, 11]


def test_a_valley_lifts_the_flap_and_a_mountain_lowers_it():
    for angle in (30, 90, -135):
        corner = fold(to_pattern(SQUARE.complete([SQUARE.crease("vertical", 1, angle)]))).vertices[0]
        assert corner == pytest.approx([1 - np.cos(np.radians(angle)), 0, np.sin(np.radians(angle))])


@pytest.mark.parametrize("seed", range(8))
def test_folding_keeps_every_faces_shape(seed):
    rng, env = np.random.default_rng(seed), OrigamiEnv(("pleats", "corners")[seed % 2])
    env.reset(seed)
    for pattern in (env.pattern(), to_pattern(moved(miura(3), lambda p: p + rng.normal(0, 0.05, p.shape)))):
        for face, placed in zip(pattern.faces, fold(pattern, rng.uniform()).polygons(), strict=True):
            assert pdist(placed) == pytest.approx(pdist(face.exterior.coords[:-1]))
    assert fold(env.pattern(), rng.uniform()).closure_error < 1e-9


def test_a_vertex_folds_rigidly_at_the_right_angles_and_no_others():
    """At a flat-foldable vertex of degree 4, the tangents of the half angles keep a fixed ratio."""
    centre, ratio = (2, 2), np.cos(np.pi / 4)

    def error(major, minor):
        rays = {(4, 2): -minor, (4, 4): major, (0, 2): minor, (4, 0): major}
        return fold(to_pattern(SQUARE.complete([Crease(centre, *ray) for ray in rays.items()]))).closure_error

    for zigzag in (20, 90, 150):
        straight = 2 * np.degrees(np.arctan(ratio * np.tan(np.radians(zigzag / 2))))
        assert error(zigzag, straight) < 1e-9 < 0.01 < error(zigzag, straight + 5)


def test_a_crease_that_stops_short_or_changes_its_angle_tears():
    for creases in ([Crease((2, 0), (2, 2), 90)], [Crease((2, 0), (2, 2), 90), Crease((2, 2), (2, 4), 45)]):
        assert fold(to_pattern(SQUARE.complete(creases))).closure_error > 0.1


def test_each_condition_names_its_vertex():
    fields = miura(2)
    assert "vertices_coords[4] breaks Maekawa" in check(to_pattern(relabelled(fields, "M", "V")))["faults"][0]
    fields["vertices_coords"][4][1] += 0.02
    result = check(to_pattern(fields))
    assert "vertices_coords[4] breaks Kawasaki" in result["faults"][0]
    assert not result["locally_flat_foldable"] and result["closure_error"] > 0.01


def test_passing_at_every_vertex_is_not_called_flat_foldable():
    result = check(to_pattern(twist()))
    assert result["faces"] == 9 and result["locally_flat_foldable"] and "flat_foldable" not in result


def changed(name, index, value):
    return HALF | {name: [value if n == index else old for n, old in enumerate(HALF[name])]}


def added(points, ends, kind="V"):
    new = {"vertices_coords": points, "edges_vertices": [ends], "edges_assignment": [kind]}
    return {name: HALF[name] + more for name, more in new.items()}


FLAP = {  # a square with one corner folded flat, where no two edges cross
    "vertices_coords": [[1, 0], [4, 0], [4, 4], [0, 4], [0, 1], [1, 1]],
    "edges_vertices": [[0, 1], [1, 2], [2, 3], [3, 4], [4, 0], [4, 5], [5, 0]],
    "faces_vertices": [[0, 1, 2, 3, 4], [0, 4, 5]],
}
BROKEN = [
    ([], "one JSON object"),
    ({"edges_vertices": HALF["edges_vertices"]}, "vertices_coords: field required"),
    (changed("vertices_coords", 2, [4]), "vertices_coords.2: list should have at least 2"),
    (changed("vertices_coords", 2, [4, "top"]), "vertices_coords.2.1: input should be a valid number"),
    (changed("vertices_coords", 2, [4, float("nan")]), "vertices_coords.2.1"),
    (changed("vertices_coords", 2, [4, 4, 3]), "is off the plane"),
    (changed("vertices_coords", 2, [0, 0]), "vertices_coords[0] and vertices_coords[2] are the same point"),
    (HALF | {"vertices_coords": [[1, 1]] * 6}, "all at one point"),
    (changed("edges_vertices", 6, [4, 6]), "edges_vertices[6] is [4, 6]"),
    (changed("edges_vertices", 6, [-1, 2]), "edges_vertices[6] is [-1, 2]"),
    (changed("edges_vertices", 6, [4, 4]), "edges_vertices[6] is [4, 4]"),
    (changed("edges_vertices", 6, [4, 0]), "edges_vertices[6] repeats edges_vertices[0]"),
    (changed("edges_assignment", 6, "C"), "edges_assignment[6] is 'C'"),
    (changed("edges_assignment", 0, "F"), "not a closed loop at vertices_coords[0]"),
    (relabelled(HALF | {"edges_foldAngle": None}, "B", "M"), "edges_assignment[0] is M, but"),
    (changed("edges_foldAngle", 6, -90), "edges_foldAngle[6] is -90, and must be from 0 to 180"),
    (changed("edges_foldAngle", 6, 181), "edges_foldAngle[6] is 181"),
    (changed("edges_foldAngle", 1, 90), "edges_foldAngle[1] is 90, and must be 0"),
    (HALF | {"edges_foldAngle": [0]}, "edges_foldAngle has 1 entries, and edges_vertices has 7"),
    (added([], [0, 2]), "edges_vertices[7] crosses or overlaps edges_vertices[6]"),
    (added([[1.000001, 2]], [2, 6]), "vertices_coords[6] lies on edges_vertices[6]"),
    (added([[6, 6]], [2, 6]), "edges_vertices[7] lies outside"),
    (FLAP | {"frame_classes": ["foldedForm"]}, "on top of each other. Its frame_classes says foldedForm"),
    ({key.lower(): value for key, value in HALF.items()}, '"edges_foldangle" should be "edges_foldAngle"'),
    (HALF | {"edges_vertices": [[0, 1]] * 10_001}, "edges_vertices: list should have at most 10000"),
    (HALF | {"padding": " " * 10_000_000}, "over the limit of 10 MB"),
]


@pytest.mark.parametrize(("fields", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_is_named_by_field_and_index(read, fields, message):
    with pytest.raises(CourseError, match=re.escape(message)):
        read(fields)


def test_a_written_pattern_reads_back_and_its_folded_form_is_folded(tmp_path):
    pattern, flat, folded = to_pattern(miura(3)), tmp_path / "flat.fold", tmp_path / "folded.fold"
    write_fold(pattern, flat)
    write_fold(to_pattern(HALF), folded, folded=True)
    assert check(read_fold(flat)) == check(pattern)
    assert [0, 1, 5, 4] in json.loads(flat.read_text())["faces_vertices"]
    assert json.loads(folded.read_text())["vertices_coords"][0] == pytest.approx([2, 0, 0])
    with pytest.raises(CourseError, match="crease pattern was expected"):
        read_fold(folded)


def test_the_command_prints_json_and_draws(tmp_path, capsys):
    (path := tmp_path / "big.fold").write_text(json.dumps(miura(32)))
    assert main([str(path), "--draw", str(tmp_path / "big.png"), "--write", str(tmp_path / "out.fold")]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["faces"] == 1024 and result["locally_flat_foldable"] and result["closure_error"] < 1e-9
    assert (tmp_path / "big.png").read_bytes().startswith(b"\x89PNG") and (tmp_path / "out.fold").exists()


@pytest.mark.parametrize(
    "text", [None, "", '{"vertices_coords": [[0, 0],', "[" * 100_000, "9" * 5000], ids=range(5)
)
def test_the_command_exits_2_on_a_file_that_it_cannot_read(tmp_path, capsys, text):
    if text is not None:
        (tmp_path / "bad.fold").write_text(text)
    assert main([str(tmp_path / "bad.fold")]) == 2
    out, err = capsys.readouterr()
    assert out == "" and "bad.fold" in err and len(err.splitlines()) == 1


@pytest.mark.skipif(not os.environ.get("FOLD_EXAMPLES"), reason="set FOLD_EXAMPLES to a folder of files")
def test_public_files():
    files = sorted(Path(os.environ["FOLD_EXAMPLES"]).rglob("*.fold"))
    assert files
    for file in files:
        record = json.loads(file.read_text("utf-8"))
        if "foldedForm" in record.get("frame_classes", []):
            with pytest.raises(CourseError, match="crease pattern was expected"):
                read_fold(file)
        else:
            result = check(read_fold(file))
            assert result["faces"] == len(record["faces_vertices"]), file.name
            assert result["locally_flat_foldable"] and result["closure_error"] < 1e-6, file.name
