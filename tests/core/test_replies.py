import json
import random

import pytest
from grpo_course import Episode, Reply, make_env, parse_reply
from grpo_course.envs.building.text import Cooling, FullControl

ACTION = {"hvac_power_level": 0.5, "thermal_charge_rate": -1}
CLEAN = json.dumps(ACTION)


def with_power(value):
    return CLEAN.replace("0.5", value)


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        (CLEAN, ()),
        (f"\n  {json.dumps(ACTION, indent=2)}\r\n", ()),
        (f"```json\n{CLEAN}\n```", ()),
        (f"```\n{CLEAN}\n```", ()),
        pytest.param(CLEAN + " " * 99_000 + "x", ("extra_text",), id="long spaces"),
        pytest.param(" " * 45_000 + f"```{CLEAN}```" + " " * 45_000, (), id="spaces round a fence"),
        (json.dumps({"room": 'a } and a { and a "', **ACTION}), ()),
        (f"Sure! Here it is: {CLEAN} Hope that helps.", ("extra_text",)),
        (f'I {{think}} so, "maybe {{ \n```json\n{CLEAN}\n```', ("extra_text",)),
        (f'Like {{"a": <number>}}, so: {CLEAN}', ("extra_text",)),
        (json.dumps({**ACTION, "why": {"deep": {"er": [1, {}]}}}), ("extra_field",)),
        (json.dumps({"action": ACTION}), ("extra_field",)),
    ],
)
def test_readable_replies(text, problems):
    parsed = parse_reply(text, Cooling)
    assert (parsed.action, parsed.problems, parsed.error) == (ACTION, problems, None)


@pytest.mark.parametrize(
    ("text", "problem", "words"),
    [
        ("", "no_json", "no JSON"),
        ("[1, 2]", "no_json", "no JSON"),
        (CLEAN * 2, "several_objects", "2 JSON objects"),
        (CLEAN[:-1], "bad_json", "broken"),
        ('{"outer": ' + CLEAN, "bad_json", "broken"),
        (CLEAN[:-1] + ', "hvac_power_level": 1}', "bad_json", "twice"),
        ("{}", "missing_field", "hvac_power_level"),
        (with_power('"0.5"'), "wrong_type", "hvac_power_level"),
        (with_power("true"), "wrong_type", "hvac_power_level"),
        (with_power("null"), "wrong_type", "hvac_power_level"),
        (with_power("NaN"), "not_finite", "hvac_power_level"),
        (with_power("-Infinity"), "not_finite", "hvac_power_level"),
        (with_power("1e999"), "not_finite", "hvac_power_level"),
        (with_power("1.01"), "out_of_range", "hvac_power_level"),
        (" " * 200_000 + CLEAN, "too_long", "characters"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_replies_are_named(text, problem, words):
    parsed = parse_reply(text, Cooling)
    assert (parsed.action, parsed.problems) == (None, (problem,))
    assert words in parsed.error


def test_a_job_slot_is_a_whole_number():
    text = json.dumps({**ACTION, "load_shed_fraction": 0, "batch_job_slot": 1.5})
    assert parse_reply(text, FullControl).problems == ("wrong_type",)


def test_a_cut_off_reply_is_invalid_even_if_it_holds_an_action():
    step = Episode.start(make_env("building"), 0).step(Reply(CLEAN + " and so", truncated=True))
    assert (step.valid, step.problems, step.reward) == (False, ("truncated",), 0)


def test_no_text_raises():
    rng = random.Random(0)
    pieces = [
        "{",
        "}",
        '"',
        "\\",
        ":",
        ",",
        "[",
        "\ud800",
        "\x00",
        "NaN",
        "9" * 400,
        '"a"',
        CLEAN,
        '{"room": "',
    ]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(3000)]
    texts += ['{"a":' * n + "1" + "}" * n for n in (300, 900, 5000)] + [
        with_power("9" * n) for n in (400, 5000)
    ]
    for text in texts:
        parsed = parse_reply(text, Cooling)
        assert (parsed.action is None) == (parsed.error is not None)
