"""Detect an identifier in a prompt, such as a serial number, that makes copies of one case look distinct."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from grpo_course.core.episodes import Trajectory

PromptMask = Callable[[str], str]
# A word that contains a digit: a number, a code, a UUID, a date or a time.
NUMERIC_TOKEN = re.compile(r"(?<![\w-])[\w-]*\d[\w-]*(?:[:./]\d\w*)*", re.ASCII)
LETTER_CODE = re.compile(r"\b[A-Z]{4,}\b")  # such as a booking reference
SCORE_DIGITS = 9  # scores that are equal to this many decimal places are the same score
MIN_AGREEMENT = 0.9  # fraction of a case's best-scoring episodes that must have the same actions
MIN_COVERAGE = 0.25  # fraction of the merged episodes that must have reached their case's best score


def mask_nothing(prompt: str) -> str:
    return prompt


def mask_all_numbers(prompt: str) -> str:
    return NUMERIC_TOKEN.sub("#", prompt)


def mask_first_number(prompt: str) -> str:
    return NUMERIC_TOKEN.sub("#", prompt, count=1)


def mask_last_number(prompt: str) -> str:
    matches = list(NUMERIC_TOKEN.finditer(prompt))
    return f"{prompt[: matches[-1].start()]}#{prompt[matches[-1].end() :]}" if matches else prompt


def mask_all_codes(prompt: str) -> str:
    return LETTER_CODE.sub("#", mask_all_numbers(prompt))


MASKS = (mask_all_codes, mask_all_numbers, mask_first_number, mask_last_number)


def find_identifier_mask(played: Iterable[Sequence[Trajectory]]) -> PromptMask:
    """Return the broadest mask that removes only text on which the scores in `played` do not depend.

    `played` has one list per policy, all on the same seeds.
    """
    policies = list(played)
    return next((mask for mask in MASKS if is_mask_supported(mask, policies)), mask_nothing)


def is_mask_supported(mask: PromptMask, played: Sequence[Sequence[Trajectory]]) -> bool:
    """Check that episodes whose masked first prompts are equal behave as copies of one case.

    The same actions must get the same score on every copy, and the best score must come from the same
    actions. Both hold for "Ticket 17: lamp". Neither holds for "What is 17 + 3?".
    """
    prompts = [t.turns[0].prompt if t.turns else "" for t in played[0]]
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        groups[mask(played[0][index].system), mask(prompt)].append(index)
    merged_count = best_count = agreeing_count = 0
    best_actions: set[str] = set()
    top_score = max((round(t.score, SCORE_DIGITS) for own in played for t in own), default=0.0)
    for indices in groups.values():
        if len({(played[0][index].system, prompts[index]) for index in indices}) == 1:
            continue
        score_by_actions: dict[str, float] = {}
        indices_by_actions: dict[str, set[int]] = defaultdict(set)
        for index in indices:
            for trajectories in played:
                actions = repr([turn.action for turn in trajectories[index].turns])
                score = round(trajectories[index].score, SCORE_DIGITS)
                if score_by_actions.setdefault(actions, score) != score:
                    return False
                indices_by_actions[actions].add(index)
        merged_count += len(indices)
        best_score = max(score_by_actions.values())
        if best_score > min(score_by_actions.values()):
            best = {a: indices_by_actions[a] for a, score in score_by_actions.items() if score == best_score}
            if (copy_count := len(set().union(*best.values()))) > 1:
                best_count += copy_count
                most_common = max(best, key=lambda actions: len(best[actions]))
                agreeing_count += len(best[most_common])
                best_actions.add(most_common)
        elif best_score == top_score and len(score_by_actions) == 1:  # every policy gave the correct reply
            best_actions.update(score_by_actions)
    if len(best_actions) == 1 and all(len(t.turns) == 1 for t in played[-1]):
        return False  # one reply is best everywhere, so no part of the prompt is shown to matter more
    return best_count >= max(1, MIN_COVERAGE * merged_count) and agreeing_count >= MIN_AGREEMENT * best_count
