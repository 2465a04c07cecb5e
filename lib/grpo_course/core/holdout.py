"""Keep test cases out of training when an environment's seeds repeat a fixed list of cases.

Disjoint seed ranges are not enough there: a train seed and a test seed select the same case. So the cases
are partitioned by a hash of their first prompt. The partition depends only on the environment, so every
stage, process and resumed run computes the same one.
"""

import hashlib
import random
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Trajectory
from grpo_course.core.forks import sample_probe_action, validate_forks
from grpo_course.core.identifiers import MASKS, PromptMask, is_mask_supported, mask_nothing
from grpo_course.core.policies import can_sample
from grpo_course.core.replies import Reply, reply_text
from grpo_course.core.splits import SPLITS
from grpo_course.core.verdict import FEWEST_EPISODES
from grpo_course.support.caching import cache_by_identity
from grpo_course.support.errors import CourseError

PROBE_SEED_COUNT = 500  # per split
REMOTE_PROBE_SEED_COUNT = 100  # per split, where a reset may be a request
PROBE_PAIR_COUNT = 12  # pairs of seeds that are played to test whether they are the same case
PROBE_POLICY_COUNT = 8
PROBE_TURN_COUNT = 6
TEST_FRACTION = 0.2  # of the cases
MIN_TEST_CASES = 50  # unless that is more than half of the cases
MAX_ATTEMPTS = 1_000  # consecutive seeds that give no usable case, after which a search stops

Opening = tuple[str, str]  # the system prompt and the first prompt


@dataclass(frozen=True)
class Holdout:
    """The test cases are those whose hash is below `hash_threshold`. It is 0 if the splits share no case."""

    mask: PromptMask = mask_nothing
    hash_threshold: int = 0


def sample_train_seed(env: Env, rng: random.Random) -> int:
    """Draw a train seed whose case is not a test case."""
    return skip_test_cases(env, rng.choice(SPLITS["train"]), rng)


def skip_test_cases(env: Env, seed: int, rng: random.Random) -> int:
    """Return `seed`, or if its case is a test case, another train seed from `rng`."""
    if not (holdout := get_holdout(env)) or not holdout.hash_threshold:
        return seed
    read_opening = _make_opening_reader(env)
    for _ in range(MAX_ATTEMPTS):
        if _hash_case(read_opening(seed), holdout.mask) >= holdout.hash_threshold:
            return seed
        seed = rng.choice(SPLITS["train"])
    raise CourseError(f"{env.name} gave only test cases for {MAX_ATTEMPTS:,} consecutive train seeds.")


def get_split_seeds(env: Env, split: str, count: int) -> Sequence[int]:
    """Return up to `count` seeds of `split`. With a holdout, each is a different case on its side of it."""
    seeds = env.seeds(split, count)
    if not (holdout := get_holdout(env)) or not holdout.hash_threshold:
        return seeds
    read_opening = _make_opening_reader(env)
    seed_by_hash: dict[int, int] = {}
    last_found = seeds[0]
    for seed in env.seeds(split, len(SPLITS[split])):
        case_hash = _hash_case(read_opening(seed), holdout.mask)
        if case_hash not in seed_by_hash and (case_hash < holdout.hash_threshold) == (split == "test"):
            seed_by_hash[case_hash] = last_found = seed
        if len(seed_by_hash) == count or seed - last_found > MAX_ATTEMPTS:
            break
    return list(seed_by_hash.values())


def remove_test_transcripts(
    env: Env, transcripts: Sequence[Trajectory], test_seeds: Sequence[int]
) -> list[Trajectory]:
    """Return the `transcripts` that were not played on a test seed and do not contain a test prompt."""
    kept = [transcript for transcript in transcripts if transcript.seed not in SPLITS["test"]]
    if not (holdout := get_holdout(env)):
        return kept

    def normalize(prompt: str) -> str:
        words = unicodedata.normalize("NFKC", holdout.mask(prompt)).casefold().split()
        return f" {' '.join(words)} "  # the outer spaces restrict a match to whole words

    # Match the question alone, without a dataset's few-shot examples or its appended options.
    questions = (Episode.start(env, seed).messages()[-1]["content"] for seed in test_seeds)
    test_prompts = {normalize(question.partition("\nA. ")[0]) for question in questions}
    texts = ("\n".join(normalize(turn.prompt) for turn in transcript.turns) for transcript in kept)
    return [t for t, text in zip(kept, texts, strict=True) if not any(p in text for p in test_prompts)]


@cache_by_identity
def get_holdout(env: Env) -> Holdout | None:
    """Return the partition of `env`'s cases, or None if test cases cannot be held out."""
    # An environment made of rows has already split them by prompt.
    return Holdout() if hasattr(env, "training_rows") else _find_holdout(validate_forks(env))


def _find_holdout(env: Env) -> Holdout | None:
    if env.live and type(env).sandbox is not Env.sandbox:
        return None  # each reset of a sandbox starts real processes, and a sandbox is only for testing
    count = REMOTE_PROBE_SEED_COUNT if env.live or env.retries is not None else PROBE_SEED_COUNT
    read_opening = _make_opening_reader(env)
    if any(read_opening(seed) != read_opening(seed) for seed in range(PROBE_PAIR_COUNT)):
        return None  # the seed does not select the case
    train_seeds = random.Random(0).sample(SPLITS["train"], count)
    test_seeds = env.seeds("test", count)
    openings = {seed: read_opening(seed) for seed in (*train_seeds, *test_seeds)}

    mask = next((m for m in MASKS if _hides_only_identifiers(env, openings, m)), mask_nothing)
    hashes = {seed: _hash_case(opening, mask) for seed, opening in openings.items()}
    case_hashes = sorted(set(hashes.values()))
    if {hashes[seed] for seed in train_seeds}.isdisjoint(hashes[seed] for seed in test_seeds):
        return Holdout()
    if len(test_seeds) < count:  # the environment lists its own test cases
        return None
    if len(case_hashes) < FEWEST_EPISODES or not _opening_selects_case(env, openings, mask):
        return None
    test_count = min(len(case_hashes) // 2, max(MIN_TEST_CASES, int(TEST_FRACTION * len(case_hashes))))
    return Holdout(mask, case_hashes[test_count])


def _hides_only_identifiers(env: Env, openings: dict[int, Opening], mask: PromptMask) -> bool:
    """Play the same random actions on seeds whose openings differ only in what `mask` removes."""
    one_seed_each = {opening: seed for seed, opening in openings.items()}
    pairs = _pair_seeds(one_seed_each.values(), lambda seed: _hash_case(openings[seed], mask))
    if not (pairs and can_sample(env)):
        return False
    played: list[list[Trajectory]] = [[] for _ in range(PROBE_POLICY_COUNT)]
    for pair in pairs:
        for policy_seed, trajectories in enumerate(played):
            first, second = (_play_probe(env, seed, policy_seed) for seed in pair)
            if _describe_outcome(first, mask) != _describe_outcome(second, mask):
                return False
            trajectories += [first, second]
    return is_mask_supported(mask, played)


def _opening_selects_case(env: Env, openings: dict[int, Opening], mask: PromptMask) -> bool:
    """Check that withholding a first prompt withholds a case.

    It does not if later turns show the same prompts, as in Blackjack, or if one first prompt begins many
    different episodes, as in the building.
    """
    first_prompts = {mask(prompt) for _, prompt in openings.values()}
    pairs = _pair_seeds(openings, lambda seed: _hash_case(openings[seed], mask))
    for policy_seed, pair in enumerate(pairs):
        first, second = (
            [mask(turn.prompt) for turn in _play_probe(env, seed, policy_seed).turns] for seed in pair
        )
        if first != second or not first_prompts.isdisjoint(set(first) - {first[0]}):
            return False
    return True


def _pair_seeds(seeds: Iterable[int], get_key: Callable[[int], Hashable]) -> list[list[int]]:
    """Return up to `PROBE_PAIR_COUNT` pairs of seeds with equal keys, from as many keys as possible."""
    groups = defaultdict(list)
    for seed in seeds:
        groups[get_key(seed)].append(seed)
    return [
        group[start : start + 2]
        for start in range(0, 2 * PROBE_PAIR_COUNT, 2)
        for group in groups.values()
        if len(group) >= start + 2
    ][:PROBE_PAIR_COUNT]


def _play_probe(env: Env, seed: int, policy_seed: int) -> Trajectory:
    """Play the first turns of an episode with random actions that depend only on `policy_seed`."""
    episode = Episode.start(env, seed)
    rng = random.Random(policy_seed)
    while not episode.done and len(episode.turns) < PROBE_TURN_COUNT:
        episode.step(Reply(reply_text(sample_probe_action(episode.env, rng))))
    score = episode.score() if episode.done else sum(turn.reward for turn in episode.turns)
    return Trajectory(env.name, env.task, seed, "", episode.env.system_prompt, score, tuple(episode.turns))


def _describe_outcome(trajectory: Trajectory, mask: PromptMask) -> tuple[list[str], float]:
    return [mask(turn.prompt) for turn in trajectory.turns], trajectory.score


def _make_opening_reader(env: Env) -> Callable[[int], Opening]:
    """Return a function that resets one copy of `env`, since a fork for every seed can be slow."""
    return partial(_read_opening, env if env.live else env.fork())


def _read_opening(env: Env, seed: int) -> Opening:
    prompt = Episode(env, seed, "").call(env.reset, seed)
    return env.system_prompt, prompt


def _hash_case(opening: Opening, mask: PromptMask) -> int:
    return int.from_bytes(hashlib.sha256(ascii(list(map(mask, opening))).encode()).digest()[:8])
