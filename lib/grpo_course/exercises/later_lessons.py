"""The checks for lessons 07 to 12."""

import random
from collections import Counter

from grpo_course.core.episodes import Episode, collect
from grpo_course.core.policies import scripted
from grpo_course.core.replies import Reply
from grpo_course.envs import make_env
from grpo_course.exercises.checking import Answer, Check, Wrong, examples, require


def _replay(answer: Answer) -> None:
    env = make_env("building")
    turns = collect(env, scripted(env, "teacher"), [5])[0].turns
    for count, idea in (
        (3, "Reset with the seed, then play every reply."),
        (0, "With no replies, it is the reset's."),
    ):
        reached = answer(env, 5, [turn.reply for turn in turns[:count]])
        require(isinstance(reached, str), "Return the prompt, which is text, not the whole Step.")
        require(reached == turns[count].prompt, f"After {count} replies it gave {reached!r}. {idea}")


def _with_retries(answer: Answer) -> None:
    def attempts(failures: int) -> tuple[object, int]:
        calls = 0

        def attempt() -> float:
            nonlocal calls
            require((calls := calls + 1) < 50, "It never gives up. Stop after `tries` attempts.")
            if calls <= failures:
                raise ConnectionError
            return 0.0

        try:
            return answer(attempt, 3), calls
        except (ConnectionError, RuntimeError):
            return "raised", calls

    require(attempts(0) == (0.0, 1), "A reward of 0 is an answer. Return it at once, and try no more.")
    require(attempts(2) == (0.0, 3), "It should survive two failures when it has three tries.")
    try:
        result, calls = attempts(100)
    except Wrong as reason:
        raise Wrong(f"When every try fails, it should raise. {reason}") from None
    require(
        result == "raised", f"When every try failed, it returned {result!r}, which would pass for a reward."
    )
    require(calls == 3, f"It made {calls} attempts, not 3.")


def _balanced(answer: Answer) -> None:
    tasks = list(answer({"one": ["a"], "three": ["b", "c", "d"]}, 12))
    require(len(tasks) == 12, f"It gave {len(tasks)} tasks, not 12.")
    require(tasks.count("a") == 6, f"Theme `one` got {tasks.count('a')} of 12. Balance themes, not tasks.")
    require(
        Counter(tasks) == {"a": 6, "b": 2, "c": 2, "d": 2}, "Within a theme, its tasks should take turns."
    )


def _weather(answer: Answer) -> None:
    state = random.getstate()
    # Two unseeded weeks are the same 1 time in 64, so every seed is tried twice.
    pairs = [(answer(seed), answer(seed)) for seed in range(1, 8)]
    first, *others = (week for week, _ in pairs)
    touched = random.getstate() != state
    random.setstate(state)
    require(len(first) == 6 and set(first) <= {"sun", "rain"}, 'Return six days, each "sun" or "rain".')
    require(all(week == again for week, again in pairs), "The same seed gave two different weeks.")
    require(not touched, "It uses the global generator, which every episode shares. Make your own.")
    require(any(week != first for week in others), "Every seed gives the same week.")
    require(
        any(len(set(week)) > 1 for week in others), "No week is mixed. Make the generator once, not each day."
    )


def _brevity(answer: Answer) -> None:
    episode = Episode.start(make_env("building"), 0)
    empty, short, full, long, longer, huge = (
        answer(episode, Reply("x" * n)) for n in (0, 10, 40, 50, 60, 9999)
    )
    require(
        empty == short == full == 0, "Up to 40 characters it should be 0, or saying less would always pay."
    )
    require(longer < long < 0, "Beyond 40 characters, each further one should cost a little.")
    require(-1 <= huge <= longer, "Keep it from -1 to 0, or one rambling reply would swamp its whole batch.")


GAMES = [{"game": game} for game in (1, 2, 1, 3)]
CHECKS: dict[str, Check] = {
    "replay": _replay,
    "with_retries": _with_retries,
    "balanced": _balanced,
    "loss_mask": examples(
        (([([1, 2], [3])],), [0, 0, 1], "The environment's tokens get 0 and the policy's get 1."),
        (
            ([([1], [2, 9]), ([4, 5], [6, 9])],),
            [0, 1, 1, 0, 0, 1, 1],
            "Every turn's reply counts, to its last token.",
        ),
    ),
    "turns_kept": examples(
        (([90, 30, 30], 60), 2, "Count from the latest turn, and a turn that just fits is kept."),
        (([10, 90, 30], 60), 1, "Stop at the first that doesn't fit, or the history would have a hole."),
        (([10, 10], 60), 2, "Everything fits here."),
    ),
    "next_stage": examples(
        ((0, 0.3, 0.6, 3), 0, "Below the bar, it stays."),
        ((1, 0.6, 0.6, 3), 2, "Reaching the bar is enough."),
        ((2, 0.1, 0.6, 3), 2, "It is never sent back."),
        ((3, 0.9, 0.6, 3), 3, "There is nothing after the last stage."),
    ),
    "worth": examples(
        (([-3, 10, 1], 0), -3, "A horizon of 0 is the reply's own round."),
        (([-3, 10, 1], 1), 7, "Add the reply's own round and `horizon` more."),
        (([-3, 10], 5), 7, "The season may end first."),
    ),
    "shortest_horizon": examples(
        (([-3, 10], [0, 0]), 1, "Shipping pulls ahead once the next round counts."),
        (([-9, 4, 4, 4], [0, 0, 0, 0]), 3, "Compare running totals, not single rounds."),
        (([-3, 5, 9], [0, 2, 2]), 2, "Compare with waiting, not with zero. A tie teaches nothing."),
    ),
    "maekawa": examples(
        (("MMMV",), True, "Three and one differ by two."),
        (("VVMV",), True, "Either kind may be the more common."),
        (("MVMV",), False, "Equal numbers can't lie flat."),
        (("VVVV",), False, "The difference must be exactly two."),
        (("MMVMMV",), True, "A vertex may have more than four creases: four and two differ by two."),
        (("MVMVMV",), False, "Three and three don't differ by two."),
    ),
    "kawasaki": examples(
        (([90, 90, 90, 90],), True, "Every other angle adds up to 180."),
        (([60, 90, 120, 90],), True, "Add alternate angles, not neighbours."),
        (([60, 120, 60, 120],), False, "Any vertex adds up to 360. It is the alternate angles that matter."),
        (([90, 180, 90],), False, "An odd number of creases can't lie flat."),
    ),
    "split_by_game": examples(
        (
            (GAMES, {1}),
            ([GAMES[1], GAMES[3]], [GAMES[0], GAMES[2]]),
            "Training first, and a game's rows together.",
        ),
        ((GAMES, {3}), (GAMES[:3], GAMES[3:]), "Go by each row's game, not by its place."),
    ),
    "pair_accuracy": examples(
        (
            ([(0.9, 0.1), (0.2, 0.3)],),
            0.5,
            "A pair is right when the better reply, the first, scores higher.",
        ),
        (([(0.51, 0.5), (0.2, 0.1)],), 1, "Only the order counts, not the size of the scores."),
        (([(0.4, 0.4)],), 0.5, "A tie is half right, so a model that always says the same gets 50%."),
    ),
    "repetition": examples(
        (("take one then hold",), 0, "Every word is different."),
        (("go on go on",), 0, "Exactly half is not below 0.5."),
        (("Take take bel take bel",), -0.5, "Ignore the letter case: 2 of these 5 words are different."),
        (("win win win win",), -1, "Test for the lower threshold first."),
        (("",), 0, "No words, no repetition. The length penalty deals with silence."),
    ),
    "weather": _weather,
    "brevity": _brevity,
}
