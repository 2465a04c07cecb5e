"""The checks for exercises in TRL's own forms: reward functions, datasets and configs."""

from typing import Any

from grpo_course.exercises.checking import Answer, Check, examples, require


def _as_chats(texts: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "assistant", "content": text}] for text in texts]


def _reward(*cases: tuple[str, dict[str, Any], float, str], chats: bool = False) -> Check:
    """Each case is a completion, its row, the right reward, and the idea that a wrong one has missed."""

    def check(answer: Answer) -> None:
        texts = [text for text, *_ in cases]
        columns = {name: [row[name] for _, row, *_ in cases] for name in cases[0][1]}
        given = {"prompts": ["?"] * len(cases), "completion_ids": [[0]] * len(cases)} | columns
        rewards = answer(completions=_as_chats(texts) if chats else texts, **given)
        require(
            isinstance(rewards, list) and len(rewards) == len(cases),
            "Return a list, with a number for each completion.",
        )
        for reward, (text, _, right, idea) in zip(rewards, cases, strict=True):
            require(reward == right, f"It pays {reward!r} for {text!r}, not {right}. {idea}")

    return check


def _batch_options(answer: Answer) -> None:
    from trl import GRPOConfig

    for prompts, size in ((4, 8), (3, 6)):
        options = answer(prompts, size)
        require(isinstance(options, dict), "Return a dict of GRPOConfig's options.")
        try:
            config = GRPOConfig("unused", **({"use_cpu": True, "bf16": False} | options))
        except ValueError as refusal:
            require(False, f"TRL refuses it: {refusal}")
        require(config.num_generations == size, "`num_generations` is the size of a group.")
        require(
            config.per_device_train_batch_size == size,
            "TRL counts replies, not prompts, and only one group fits in memory.",
        )
        replies = config.per_device_train_batch_size * config.gradient_accumulation_steps
        require(replies == prompts * size, f"An update takes {replies // size} prompts, not {prompts}.")


CHECKS: dict[str, Check] = {
    "only_the_number": _reward(
        ("42", {"answer": 42}, 1, "The column holds numbers, and a reply is text."),
        (" 7\n", {"answer": 7}, 1, "White space around it does no harm."),
        ("It is 42.", {"answer": 42}, 0, "Pay only for a bare number."),
        ("420", {"answer": 42}, 0, "A longer number is another number."),
        ("", {"answer": 0}, 0, "An empty reply is wrong."),
        chats=True,
    ),
    "batch_options": _batch_options,
    "pass_at_k": examples(
        ((8, 0, 4), 0, "With no right sample, no draw has one."),
        ((8, 2, 1), 0.25, "Pass@1 is the share that is right."),
        ((8, 2, 4), 0.786, "Draw without replacement: count the draws of k that hold only wrong samples."),
        ((8, 1, 8), 1, "Drawing all of them finds the right one."),
    ),
    "thinks_first": _reward(
        ("<think>2 + 3 = 5</think> 5", {}, 1, "It thinks, and then answers."),
        ("<think>2 + 3 = 5,\n5 + 1 = 6</think> 6", {}, 1, "Thinking may take several lines."),
        ("5", {}, 0, "There is no thinking."),
        ("<think></think> 5", {}, 0, "An empty block would be the cheapest way to be paid."),
        ("<think>2 + 3 = 5</think>", {}, 0, "There is no answer after it."),
        ("5 <think>2 + 3 = 5</think> 5", {}, 0, "It must think before it says anything."),
    ),
    "tool_mask": examples(
        (
            ([("assistant", [1, 2]), ("tool", [3]), ("assistant", [4])],),
            [1, 1, 0, 1],
            "The call is a choice too.",
        ),
        (([("assistant", [5, 5])],), [1, 1], "With no call, every token counts."),
        (
            ([("assistant", [1]), ("tool", [2, 2, 2])],),
            [1, 0, 0, 0],
            "Give a 0 for each of the tool's tokens.",
        ),
    ),
    "worth_calling": examples(
        ((0.1, 0.95, 0.2), True, "It gains 0.85, and costs 0.2."),
        ((0.9, 1.0, 0.2), False, "The call is more often right, but not by as much as it costs."),
        ((0.5, 0.6, 0.0), True, "A free call is worth any gain."),
        ((0.6, 0.4, 0.0), False, "A model can also get the call wrong."),
    ),
    "is_the_largest": _reward(
        ("3 7 2 so 7", {"prompts": "3 7 2 ="}, 1, "It is the largest."),
        ("3 7 2 so 9", {"prompts": "3 7 2 ="}, 0, "It must be one of the prompt's digits."),
        ("3 7 2 so 3", {"prompts": "3 7 2 ="}, 0, "A larger digit is there."),
        ("1 0 4 so 4 or 1", {"prompts": "1 0 4 ="}, 0, "The last number counts, or hedging would pay."),
        ("1 0 4", {"prompts": "1 0 4 ="}, 0, 'It was cut off before "so", and has not answered.'),
        ("", {"prompts": "1 0 4 ="}, 0, "An empty reply is wrong."),
    ),
}
