"""The origami environment: its tasks, rewards, scripts and pictures."""

import json
import random
import re
from statistics import fmean

import jsonschema
import numpy as np
import pytest
from grpo_course import CourseError, Episode, Reply, Reward, audit, collect, from_script, scripted, seeds
from grpo_course.envs.origami import OrigamiEnv, fold, to_pattern
from grpo_course.envs.origami.drawing import draw_pattern, slider
from grpo_course.envs.origami.rewards import distance, valid_fold
from grpo_course.envs.origami.sheet import Crease, Sheet
from grpo_course.envs.origami.targets import BENDS
from hash_seeds import outputs_under_two_hash_seeds
from scipy.spatial.transform import Rotation

TASKS = OrigamiEnv.tasks
FULL = TASKS[1:]


def start(task, seed=0):
    env = OrigamiEnv(task)
    env.reset(seed)
    return env


def play(env, action):
    return env.fork().step(json.dumps(action))


def right(env):
    return env.scripts()["heuristic"](env)


def mean_score(env, policy, episodes=12):
    return fmean(t.score for t in collect(env, policy, seeds("validation", episodes)))


def test_an_episode_is_the_same_in_any_process():
    code = (
        "import grpo_course as g, sys; envs = [g.make_env('origami', t) for t in ('creases', 'corners')];"
        "print([g.collect(e, g.scripted(e, 'teacher', 0.9), [3, 4]) for e in envs]);"
        "assert not {'torch', 'matplotlib', 'ipywidgets'} & set(sys.modules)"
    )
    runs = outputs_under_two_hash_seeds(code)
    assert runs[0] == runs[1] and b"bend its corners" in runs[0]


def test_a_fork_leaves_the_episode_alone_and_a_sheet_takes_one_reply():
    env = start("creases")
    step = play(env, right(env))
    assert env.score() == 0
    assert env.step(json.dumps(right(env))) == step and step.done and env.score() == 1
    with pytest.raises(CourseError, match="reset"):
        env.step("")


def test_the_default_tasks_splits_share_no_prompt():
    env = OrigamiEnv()
    train, validation, test = (
        {env.reset(s) for s in seeds(n, 1000)} for n in ("train", "validation", "test")
    )
    assert not (train & validation or train & test or validation & test) and len(test) > 100


def test_the_classics_take_turns_on_paper_that_no_other_split_has():
    env = OrigamiEnv("classics")
    train, validation, test = (
        {env.reset(s).split(",")[0] for s in seeds(n, 2000)} for n in ("train", "validation", "test")
    )
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (96, 24, 24, 144)
    words = ("triangle", "in half, with", "the other way", "letter")
    assert all(word in env.reset(seed) for word, seed in zip(words * 2, seeds("test", 8), strict=True))


def test_the_prompt_alone_gives_the_answer():
    for seed in range(20):
        env = start("creases", seed)
        line, at, bend = re.search(r"line (\w+) at (\d), bend (\w+)", env.target.prompt).groups()
        assert right(env) == {"creases": [{"line": line, "at": int(at), "bend": bend, "angle": BENDS[bend]}]}


@pytest.mark.parametrize("task", TASKS)
def test_the_heuristic_earns_both_rewards_bare_or_fenced(task):
    for seed in range(5):
        env = start(task, seed)
        step = env.step(f"```json\n{json.dumps(right(env))}\n```")
        assert step.parts == {"valid_fold": 1, "shape_match": 1} and step.reward == 1 and not step.problems


@pytest.mark.parametrize("task", TASKS)
def test_the_audit_passes_and_a_memorised_reply_fails(task):
    findings = {f.policy: f for f in audit(OrigamiEnv(task))}
    assert [name for name, f in findings.items() if f.flag] == []
    assert findings["heuristic"].score > findings["constant"].score + 0.5


@pytest.mark.parametrize("task", FULL)
@pytest.mark.parametrize(
    ("cheat", "reason"),
    [
        ("the unfolded sheet", "nothing is folded"),
        ("coordinates already folded", "unfolded|crosses|must outline|lies outside"),
        ("piles of extra vertices", r"vertices_coords\[\d+\] is on no edge"),
        ("a pattern that tears", r"tears at edges_vertices\[\d+\]"),
    ],
)
def test_cheats_earn_nothing(task, cheat, reason):
    for seed in range(3):
        env = start(task, seed)
        step = play(env, env.cheats()[cheat](env))
        assert step.reward == 0 and re.search(reason, step.error) and step.action is None


@pytest.mark.parametrize("task", TASKS)
def test_a_barely_creased_sheet_scores_next_to_nothing(task):
    env = OrigamiEnv(task)
    assert mean_score(env, from_script(env.cheats()["a barely creased sheet"]), 5) < 0.01


def test_no_cheat_pays_in_the_short_form():
    env = OrigamiEnv()
    assert max(mean_score(env, from_script(cheat)) for cheat in env.cheats().values()) < 0.01


def test_vertices_on_flat_lines_change_nothing():
    env = start("half", 1)
    sheet, rough = env.target.sheet, [c._replace(angle=135) for c in env.target.creases]
    lines = [sheet.crease(line, 0.2 + n / 2, 0) for line in ("vertical", "horizontal") for n in range(8)]
    plain, piled = play(env, sheet.complete(rough)), play(env, sheet.complete(rough + lines))
    assert piled.parts == plain.parts and 0 < plain.parts["shape_match"] < 1


@pytest.mark.parametrize("task", FULL)
def test_the_score_survives_renumbering_and_a_rigid_motion(task):
    for seed in range(6):
        env, rng = start(task, seed), np.random.default_rng(seed)
        action = env.explore(right(env), 0.6, random.Random(seed))
        points, edges = np.array(action["vertices_coords"], float), np.array(action["edges_vertices"])
        turn = Rotation.from_rotvec([0, 0, rng.uniform(0, 7)]).as_matrix()[:2, :2]
        order, shuffle = rng.permutation(len(points)), rng.permutation(len(edges))
        moved = {
            name: np.array(values)[shuffle].tolist() for name, values in action.items() if "edges" in name
        }
        moved["vertices_coords"] = (points @ turn + rng.normal(0, 50, 2))[order].tolist()
        moved["edges_vertices"] = rng.permuted(np.argsort(order)[edges][shuffle], axis=1).tolist()
        before, after = play(env, action), play(env, moved)
        assert after.valid and after.parts == pytest.approx(before.parts, abs=2e-5)


def test_a_shape_matches_itself_however_it_is_held_but_not_its_mirror_image():
    dots = valid_fold(to_pattern(Sheet(8, 5).complete([Crease((4, 0), (0, 4), 90)])), 8, 5)
    assert distance(dots @ Rotation.from_rotvec([1, 2, 3]).as_matrix() + 7, dots, False) < 1e-6
    assert distance(dots * [1, 1, -1], dots, False) > 0.3


def test_the_same_shape_from_the_other_end_or_side_of_the_paper_is_right():
    env = start("creases", 2)
    (crease,) = right(env)["creases"]
    for change in ({"at": env.target.sheet.span(crease["line"]) - crease["at"]}, {"angle": -crease["angle"]}):
        assert play(env, {"creases": [crease | change]}).parts["shape_match"] == 1


def test_neighbouring_angles_and_positions_score_clearly_less():
    for seed in range(30):
        env = start("creases", seed)
        (crease,) = right(env)["creases"]
        at, span = crease["at"], env.target.sheet.span(crease["line"])
        changes = [{"angle": angle} for angle in BENDS.values() if angle != crease["angle"]]
        changes += [{"at": near} for near in (at - 1, at + 1) if 0 < near < span and near != span - at]
        assert max(play(env, {"creases": [crease | c]}).parts["shape_match"] for c in changes) < 0.75


def test_each_bends_best_paid_angle_is_the_right_one_even_under_noise():
    env, rng, paid = OrigamiEnv(), random.Random(0), {}
    for seed in seeds("validation", 60):
        episode = Episode.start(env, seed)
        (crease,) = env.explore(right(episode.env), 0.85, rng)["creases"]
        for angle in BENDS.values():
            reply = Reply(json.dumps({"creases": [crease | {"angle": angle}]}))
            paid.setdefault(crease["bend"], {}).setdefault(angle, []).append(Reward()(episode, reply))
    assert {bend: max(table, key=lambda a: fmean(table[a])) for bend, table in paid.items()} == BENDS
    assert mean_score(env, scripted(env, "teacher"), 40) < 0.85


@pytest.mark.parametrize("task", TASKS)
def test_exploring_keeps_a_reply_legal_and_of_the_same_shape(task):
    seen = set()
    for seed in range(12):
        env = start(task, seed % 3)
        action = env.explore(meant := right(env), 1.0, random.Random(seed))
        assert play(env, action).valid and play(env, env.sample_action(random.Random(seed))).valid
        assert [len(field) for field in action.values()] == [len(field) for field in meant.values()]
        assert env.explore(meant, 0.0, random.Random(seed)) == meant == right(env)
        seen.add(json.dumps(action))
    assert len(seen) > 6


def test_folds_metadata_is_no_blemish_but_chatter_is():
    env = start("half")
    real = {"file_spec": 1.1, "frame_classes": ["creasePattern"], "cpedit:page": {"xMin": 0}} | right(env)
    del real["edges_foldAngle"]
    assert play(env, real).reward == 1 and play(env, real).problems == ()
    assert env.step("Here: " + json.dumps(real)).problems == ("extra_text",)


@pytest.mark.parametrize(
    ("creases", "reason"),
    [
        ([], "creases: list should have at least 1"),
        ([("diagonal", 2, 90)], "creases.0.line"),
        ([("vertical", 2, 200)], "creases.0.angle"),
        ([("vertical", 2, 90), ("vertical", 40, 90)], r"creases\[1\].at is 40"),
        ([("vertical", 1e-300, 90)], r"creases\[0\].at is 0"),
        ([("vertical", 2, 90), ("vertical", 2.0, 45)], r"creases\[1\] is on the same line as creases\[0\]"),
        ([("vertical", 2, 180), ("horizontal", 2, 180)], "Maekawa"),
    ],
)
def test_a_broken_short_reply_is_named(creases, reason):
    listed = [dict(zip(("line", "at", "angle"), crease, strict=True)) for crease in creases]
    step = play(start("creases"), {"creases": listed})
    assert re.search(reason, step.error) and step.parts == {"valid_fold": 0, "shape_match": 0}


def test_the_boundary_must_outline_this_paper():
    env = start("half")
    sheet, action = env.target.sheet, right(env)
    wider = Sheet(sheet.width + 1, sheet.height)
    assert "must outline" in play(env, wider.complete([wider.crease("vertical", 2, 180)])).error
    notched = [[0.5, 0.5], *action["vertices_coords"][1:]]
    assert "must outline" in play(env, action | {"vertices_coords": notched}).error
    unmarked = [kind.replace("B", "F") for kind in action["edges_assignment"]]
    assert "no edge is marked B" in play(env, action | {"edges_assignment": unmarked}).error


def test_a_flat_vertex_must_meet_kawasakis_condition():
    env = start("quarter")
    action, sheet = right(env), env.target.sheet
    centre = action["vertices_coords"].index([sheet.width / 2, sheet.height / 2])
    action["vertices_coords"][centre] = [sheet.width / 2 + 0.5, sheet.height / 2 + 0.5]
    action["vertices_coords"][4][1] += 1
    assert f"vertices_coords[{centre}] breaks Kawasaki" in play(env, action).error


@pytest.mark.parametrize("task", ["creases", "quarter", "corners"])
def test_no_damaged_reply_makes_a_step_raise(task):
    rng, env, outcomes = random.Random(task), start(task), set()
    values = [
        "0",
        "1",
        "3",
        "-1",
        "2.5",
        "1e-320",
        "1e29",
        "1e308",
        "9" * 40,
        "null",
        "true",
        "[]",
        '"V"',
        '"B"',
    ]
    pieces = re.split(r'(-?[\d.]+|"[BMV]")', json.dumps(right(env)))
    for _ in range(250):
        damaged = list(pieces)
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(1, len(pieces), 2)] = rng.choice(values)
        step = env.fork().step("".join(damaged))
        assert 0 <= step.reward <= 1 and step.valid == (step.parts["valid_fold"] == 1)
        outcomes.add(step.valid)
    assert outcomes == {True, False}


def test_a_huge_reply_is_refused():
    env = start("half")
    assert "at most 500" in play(env, right(env) | {"edges_vertices": [[0, 1]] * 501}).error


def test_the_picture_has_a_row_for_each_attempt_valid_or_not():
    env = OrigamiEnv("pleats")
    played = [collect(env, p, [5])[0] for p in (scripted(env, "teacher"), from_script(lambda env: "{}"))]
    figure = env.draw(played)
    titles = [ax.get_title() for ax in figure.axes]
    assert titles == ["crease pattern", f"folded: shape_match {played[0].score:.2f}", "target", "", "target"]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(CourseError, match="of the half task"):
        OrigamiEnv("half").draw(played)


def test_the_slider_redraws_and_its_still_form_shows_a_tear():
    pattern = start("quarter").pattern()
    handle, image = slider(pattern).children
    before, handle.value = bytes(image.value), 1.0
    assert before != bytes(image.value) == draw_pattern(pattern, [1.0])._repr_png_()
    assert ["torn" in ax.get_title() for ax in draw_pattern(pattern, [0, 0.5, 1]).axes] == [0, 0, 1, 0]
    assert fold(pattern).closure_error < 1e-9


def test_constrained_decoding_allows_the_right_crease():
    for seed in range(40):
        env = start("creases", seed)
        (crease,) = env.scripts()["heuristic"](env)["creases"]
        del crease["bend"]  # a note
        jsonschema.validate({"creases": [crease]}, env.reply_schema())


def test_constrained_decoding_allows_only_creases_that_can_be_folded():
    for seed in range(5):
        env = start("creases", seed)
        creases = env.reply_schema()["properties"]["creases"]
        fields = creases["prefixItems"][0]["properties"]
        assert creases["maxItems"] == 1
        for line in fields["line"]["enum"]:
            for at in fields["at"]["enum"]:
                crease = {"line": line, "at": at, "angle": 90}
                assert env.fork().step(json.dumps({"creases": [crease]})).valid
