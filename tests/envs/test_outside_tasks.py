"""Gymnasium and reasoning-gym, by name."""

import importlib.util
import json
import os
import sys

import gymnasium
import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    check_env,
    collect,
    get_profile,
    make_env,
    repeat,
    scripted,
)
from grpo_course.checks import signal
from grpo_course.cli import main
from grpo_course.runs.sizing import affordable_episodes

needs_reasoning_gym = pytest.mark.skipif(
    not (importlib.util.find_spec("reasoning_gym") or os.environ.get("CI")), reason="needs its extra"
)


@pytest.mark.parametrize(
    ("name", "options", "returns"),
    [
        ("Blackjack-v1", {}, (-1, 1)),
        ("FrozenLake-v1", {}, (0, 1)),
        ("CartPole-v1", {"max_episode_steps": 200}, (0, 200)),
    ],
)
def test_a_game_meets_the_contract_and_plays_as_gymnasium_does(name, options, returns):
    env, game = make_env(f"gym:{name}", **options), gymnasium.make(name, **options)
    assert [str(check) for check in check_env(env) if not check.ok] == [] and (env.low, env.high) == returns
    for played in collect(env, scripted(env, "random"), range(20)):
        game.reset(seed=played.seed)
        total = sum(game.step(turn.action["action"])[1] for turn in played.turns)
        assert played.score == pytest.approx((total - returns[0]) / (returns[1] - returns[0]))


def test_a_games_action_mask_narrows_the_choices_and_an_invalid_reply_forfeits():
    episode = Episode.start(make_env("gym:Taxi-v4"), 0)
    mask = gymnasium.make("Taxi-v4").reset(seed=0)[1]["action_mask"]
    assert episode.env.reply_schema()["properties"]["action"]["enum"] == mask.nonzero()[0].tolist()
    (illegal_pickups,) = collect(episode.env, repeat('{"action": 4}'), [0])
    assert episode.step(Reply("wait")).done and episode.score() <= illegal_pickups.score < 0


def test_cliff_scores_are_linear_in_the_return_and_separate_idling_from_the_shortest_path():
    env = make_env("gym:CliffWalking-v1")
    plans = [0, *[1] * 11, 2], [3], [1]
    played = [collect(env, repeat(*(json.dumps({"action": a}) for a in plan)), [0])[0] for plan in plans]
    assert [trajectory.metrics["return"] for trajectory in played] == [-13, -200, -20_000]
    assert [trajectory.score for trajectory in played] == pytest.approx([286 / 300, 99 / 300, -19_701 / 300])


@pytest.mark.parametrize(("owner", "is_live"), [("self", False), ("Coin", True)])
def test_local_gym_module_is_found_and_scored_correctly(owner, is_live, tmp_path, monkeypatch):
    (tmp_path / f"coin_on_{owner}.py").write_text(f"""
import gymnasium
class Coin(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        {owner}.side = int(self.np_random.integers(2))
        return self.side, {{}}
    def step(self, action):
        return self.side, float(action == self.side), True, False, {{}}
gymnasium.register("CoinOn{owner}-v0", entry_point=Coin)
""")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    env = make_env(f"gym:coin_on_{owner}:CoinOn{owner}-v0")
    played = collect(
        env, lambda episodes: [Reply(f'{{"action": {e.prompt[-1]}}}') for e in episodes], range(20)
    )
    assert env.live == is_live and {trajectory.score for trajectory in played} == {1}


@pytest.mark.parametrize("game", ["Countdown-v0", "Cryptarithm-v0", "Slitherlink-v0", "ThreeCardMonte-v0"])
def test_textarena_game_that_ends_on_invalid_moves_scores_zero(game):
    (played,) = collect(make_env(f"textarena:{game}"), repeat("no idea"), [1])
    assert played.score == 0 and [turn.valid for turn in played.turns] == [False, False]


@needs_reasoning_gym
@pytest.mark.parametrize(
    "task", ["gsm_symbolic", "list_functions", "prime_factorization", "game_of_life_halting", "mini_sudoku"]
)
def test_reasoning_task_rewards_the_reference_answer_and_no_other(task):
    env = make_env(f"reasoning-gym:{task}")
    for seed in (*env.seeds("train", 2), *env.seeds("test", 2)):
        env.reset(seed)
        replies = str(env.row["answer"]), "I do not know"
        assert [collect(env, repeat(reply), [seed])[0].score for reply in replies] == [1, 0]


def test_a_game_of_chance_with_few_prompts_gets_a_large_test():
    assert affordable_episodes(make_env("gym:Blackjack-v1"), 30) == 2000
    assert affordable_episodes(make_env("building"), 30) == 50


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["gym:Pendulum-v1"], "Only Discrete"),
        (["gym:NoSuchGame-v0"], "NoSuchGame"),
        (["gym:FrozenLake-v1", "--env-arg", "slipery=false"], "slipery"),
        (["gym:FrozenLake-v1", "--env-arg", "is_slippery"], "NAME=VALUE"),
        (["gym:FrozenLake-v1", "--env-arg", "return_range=3"], "such as [-1, 1]"),
        (["building", "--env-arg", "size=3"], "'size'"),
    ],
)
def test_a_mistake_gets_one_message(words, cause, capsys):
    assert main(["eval", *words]) == 2 and cause in capsys.readouterr().err


def test_an_option_may_be_typed_as_python_would(capsys):
    assert make_env("gym:FrozenLake-v1", is_slippery=False).options == {"is_slippery": False}
    words = ["--env-arg", "is_slippery=False", "--env-arg", "desc=['SG']", "--policy=constant", "--json"]
    assert main(["eval", "gym:FrozenLake-v1", *words]) == 0
    assert json.loads(capsys.readouterr().out)["policies"]["constant"]["steps"] == 1


def test_a_missing_extra_gets_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(CourseError, match='Run: pip install "gymnasium'):
        make_env("gym:CartPole-v1")


@needs_reasoning_gym
def test_a_reasoning_task_takes_the_answer_out_and_never_tests_on_what_it_trains():
    env = make_env("reasoning-gym:chain_sum", max_terms=2, max_digits=1)
    train, test = ({env.reset(seed) for seed in env.seeds(split, 300)} for split in ("train", "test"))
    assert len(test) > 10 and not train & test
    env.reset(5)
    answer = env.row["answer"]
    replies = [answer, f"The final answer is {answer}.", f"{answer}1", "no idea"]
    assert [collect(env, repeat(reply), [5])[0].score for reply in replies] == [1, 1, 0, 0]
    with pytest.raises(CourseError, match="most_terms"):
        make_env("reasoning-gym:chain_sum", most_terms=2)


@needs_reasoning_gym
def test_wordiness_costs_reward_but_no_score_and_never_outweighs_the_answer():
    episode = Episode.start(make_env("reasoning-gym:gcd", max_value=60), 5)
    answer, reward = episode.env.row["answer"], get_profile("cpu").reward()
    right = [
        answer,
        f"<think>{'Hmm. ' * 40}</think>{answer}",
        f"The GCD is {answer}.",
        "Well, " * 40 + answer,
    ]
    judged = [reward.judge(episode, Reply(text)) for text in right]
    bare, thought, sentence, speech = (judgement.total for judgement in judged)
    assert [judgement.score for judgement in judged] == [1, 1, 1, 1]
    assert 1 == bare == thought > sentence > speech == 0.75
    wrong = [Reply("99"), Reply("Well, " * 40), Reply("Well", truncated=True)]
    assert [reward(episode, reply) for reply in wrong] == [0, -0.25, -0.5]


@needs_reasoning_gym
def test_wrong_answers_of_different_lengths_are_no_signal(monkeypatch):
    class Wrong:
        def constraint(self, env):
            return None

        def training_temperature(self, env):
            return 1.0

        def __call__(self, episodes, temperature):
            return [Reply("no " * (1 + row % 8)) for row in range(len(episodes))]

    monkeypatch.setattr(signal, "MOST_GROUPS", 4)
    monkeypatch.setattr(signal, "blind_reply", lambda *_: Reply("no"))
    profile = get_profile("cpu")
    found = signal.check_signal(make_env("reasoning-gym:gcd"), profile, profile.reward(), Wrong())
    assert len({judgement.total for judgement in found.judgements}) > 1
    assert found.with_spread == 0 and "never right" in found.cure


def test_a_file_of_questions_gets_a_constant_and_pass_at_k(tmp_path, capsys):
    rows = [{"Prompt": f"Is {n} large?", "Answer": 7 if n % 4 else 3} for n in range(60)]
    (file := tmp_path / "ROWS.JSONL").write_text("\n".join(map(json.dumps, rows)))
    words = ["--score=number", "--system=Be brief.", "--profile=dry", "--steps=1", "--reply-tokens=3"]
    assert (
        main(["run", str(file), *words, "--set=signal_check=off", "--json", f"--out={tmp_path / 'run'}"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["pass_at"].keys() == {"base", "trained"} and "constrained" not in report
    constant = json.loads((tmp_path / "run/episodes/constant.jsonl").read_text().splitlines()[0])
    assert (constant["turns"][0]["reply"], constant["system"]) == ("7", "Be brief.")
