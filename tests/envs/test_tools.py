"""Tool calls, thinking, and TextArena's games."""

import json
import random
import sys

import grpo_course as course
import pytest
from grpo_course import CourseError, Episode, Reply, ToolEnv, Tools
from grpo_course.envs.with_tools import MOST_CALLS
from grpo_course.training.direct import Direct
from toy import Lamp

ROWS = [{"prompt": f"Halve {2 * n}.", "answer": n} for n in range(1, 41)]


def divide(a: int, b: int = 2) -> float:
    """Divide a by b."""
    return a / b


def call(name="divide", **arguments):
    return Reply(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")


@pytest.fixture
def episode():
    return Episode.start(ToolEnv(ROWS, "number", [divide]), 0)


def test_a_result_is_the_next_prompt_and_the_answer_ends_the_episode(episode):
    right = episode.env.row["answer"]
    fork = episode.fork()
    assert float(episode.step(call(a=2 * right)).prompt) == right and not episode.done
    assert [message["role"] for message in episode.messages()] == ["user", "assistant", "tool"]
    assert len(fork.messages()) == 1
    assert episode.step(Reply(f"It is {right}.")).done and episode.score() == 1


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("eval", a=1), "the tools are divide"),
        (call(a="many"), "a: input should be a valid integer"),
        (call(a=1, c=2), "c: extra inputs"),
        (Reply('<tool_call>{"name": "divide"'), "not valid JSON"),
    ],
)
def test_a_bad_call_is_counted_and_wastes_the_turn(episode, reply, told):
    step = episode.step(reply)
    assert step.problems == ("bad_call",) and told in step.prompt and not step.done


def test_a_tool_that_raises_tells_the_model(episode):
    assert "ZeroDivisionError" in episode.step(call(a=1, b=0)).prompt
    assert episode.env.metrics() == {"tool calls": 1, "tool errors": 1}


def test_calling_for_ever_ends_with_no_answer(episode):
    steps = [episode.step(call(a=2 * episode.env.row["answer"])) for _ in range(MOST_CALLS + 1)]
    assert steps[-1].done and steps[-1].problems == ("too_many_calls",) and episode.score() == 0


def test_a_tool_needs_types():
    with pytest.raises(CourseError, match="needs a name and a type for its argument a"):
        Tools([lambda a: a])


def test_only_the_models_own_tokens_carry_loss(monkeypatch):
    env = ToolEnv(ROWS, "number", [divide])
    agent = course.load_agent(course.get_profile("dry", env, steps=1, prompts_per_step=1))
    rng = random.Random(0)

    def scripted(prompts, *_, **__):
        called = ["<tool_response>" in agent.tokenizer.decode(prompt) for prompt in prompts]
        return [agent.encode_reply(rng.choice("123") if done else call(a=1554).text) for done in called]

    read = Direct.make_batch
    passes = []
    monkeypatch.setattr(agent.engine, "generate", scripted)
    monkeypatch.setattr(Direct, "make_batch", lambda self: passes.extend(read(self)) or passes)
    course.train(agent, env)
    prompts, replies = (
        [agent.tokenizer.decode(row) for part in passes for row in getattr(part, side)]
        for side in ("prompts", "replies")
    )
    assert any("777" in prompt for prompt in prompts) and not any("777" in reply for reply in replies)
    assert any("1554" in reply for reply in replies)


@pytest.mark.parametrize("opening", ["<think>", ""])  # some templates open the block themselves
def test_what_is_thought_is_never_the_action(opening, episode):
    step = Episode.start(Lamp(), 0).step(Reply(f'{opening}Is it {{"door": 0}}?</think>\n{{"door": 1}}'))
    assert step.action == {"door": 1} and not step.problems
    thought = f"{opening}{call(a=1).text} {episode.env.row['answer']}</think>"
    assert episode.step(Reply(f"{thought} I don't know.")).done and episode.score() == 0


def test_a_thought_that_never_ends_is_no_action():
    assert not Episode.start(Lamp(), 0).step(Reply('<think>{"door": 0}')).valid


def test_a_textarena_game_follows_its_seed_and_can_be_won():
    env = course.make_env("textarena:GuessTheNumber-v0")

    def halving(episodes):
        replies = []
        for episode in episodes:
            low, high = 1, 20
            for turn, later in zip(episode.turns, [*episode.turns[1:], episode], strict=False):
                guess = int(turn.reply.strip("[]"))
                is_higher = later.prompt.rfind("higher") > later.prompt.rfind("lower")
                low, high = (guess + 1, high) if is_higher else (low, guess - 1)
            replies.append(Reply(f"[{(low + high) // 2}]"))
        return replies

    played = course.collect(env, halving, range(6))
    assert [t.score for t in played] == [1] * 6 and len({t.turns[-1].reply for t in played}) > 2
    assert played[3:] == course.collect(env, halving, range(3, 6))
    assert Episode.start(env, 0).step(Reply("no idea")).problems == ("refused",)


def test_a_textarena_game_trains_and_gets_a_report(tmp_path):
    env = course.make_env("textarena:TowerOfHanoi-v0")
    profile = course.get_profile(
        "dry", env, steps=1, prompts_per_step=1, max_reply_tokens=3, signal_check="off"
    )
    assert {"constant", "base", "trained"} <= course.Run(env, profile, tmp_path).evaluate()["policies"].keys()


def test_what_textarena_cannot_play_is_named(monkeypatch):
    for name in ("TicTacToe-v0", "Nothing-v0"):
        with pytest.raises(CourseError, match=f"can't start {name} for one player"):
            course.make_env(f"textarena:{name}")
    monkeypatch.setitem(sys.modules, "textarena", None)
    with pytest.raises(CourseError, match='Run: pip install "textarena'):
        course.make_env("textarena:GuessTheNumber-v0")


def test_a_further_reward_keeps_its_weight_however_many_calls_were_made():
    def flat(completions, **_):
        return [1.0] * len(completions)

    episode = Episode.start(ToolEnv(ROWS, ["number", flat], [divide], weights=[1, 0.5]), 0)
    steps = [episode.step(reply) for reply in (call(a=4), call(a=4), Reply("0"))]
    assert course.Reward(step=0, final=1).judge_episode(episode, steps).total == 0.5


def test_words_before_a_call_stay_in_the_chat_and_thinking_does_not(episode):
    episode.step(Reply(f"<think>Hm.</think>Let me see. {call(a=4).text}"))
    assert episode.messages()[1]["content"] == "Let me see."
    agent = course.load_agent(course.get_profile("dry"))
    assert "Let me see.<tool_call>" in agent.tokenizer.decode(agent.encode(episode.messages()))
