"""Find the best policy that ignores its prompts, within a bound on the work."""

import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from grpo_course.core.abstentions import is_unscored
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.replies import Reply, reply_text
from grpo_course.core.schemas import field_values, made_legal
from grpo_course.support.errors import CourseError

Plan = list[Any]  # actions, or the texts of replies
MOST_TURNS = 500_000  # in all, in this process
MOST_REQUESTS = 5_000  # in all, through a server
MAX_FREE_TEXT_TURNS = 2_000  # in all, where each turn calls a scorer that may be slow
RACE_TURNS = 150_000  # of those, for close candidates
RACE_EPISODES = 2_560  # for any one close candidate
SEARCH_EPISODE_COUNT = 40  # for each candidate, before the close ones play more
SAMPLES = 30
OUTCOMES = {0.0, 0.5, 1.0}
CLOSE = 2.5  # standard errors behind the leader
QUIET = 15  # seconds between words of progress


def planned(plan: Plan, episode: Episode) -> Any:
    """What a plan says at this turn."""
    return made_legal(plan[len(episode.turns) % len(plan)], episode.env.reply_schema())


class Search:
    """Every candidate plays the same train seeds, so that their differences are paired."""

    def __init__(self, env: Env, episodes: int) -> None:
        self.env = env
        self.episodes = len(env.seeds("train", episodes))
        self.seeds = env.seeds("train", max(episodes, RACE_EPISODES))
        self.served = hasattr(env, "requests")
        self.bound, self.unit = (MOST_REQUESTS, "requests") if self.served else (MOST_TURNS, "turns")
        if hasattr(env, "training_rows"):
            self.bound = MAX_FREE_TEXT_TURNS
        self.spent = 0
        self.cut = False
        self.told = time.monotonic()
        self.plans: dict[tuple[str, ...], Plan] = {}
        self.scores: dict[tuple[str, ...], list[float | None]] = {}
        self.costs: dict[tuple[str, ...], int] = {}
        self.minimum_score = 0.0  # which an unscored reply gets
        self.starts: dict[int, Episode] = {}

    def best(self, plans: Sequence[Plan]) -> Plan:
        """The best of `plans`. With none, the best of some sampled actions, refined a field at a time."""
        if self.served:
            self._say(f"up to {self.bound:,} requests")
        rng = random.Random(0)
        first = list(plans) or [[self.env.sample_action(rng)] for _ in range(SAMPLES)]
        grid = {} if plans else self._get_field_grid()
        count = self._affordable(first, list(grid.values()))

        def score(plan: Plan) -> float:
            return self._mean(self._key(plan), count)

        for plan in first:  # an unscored reply's value depends on the scores of all candidates
            score(plan)
        best = max(first, key=score)
        before = None
        while grid and best != before:
            before = best
            for name, values in grid.items():
                best = max([best, *([{**best[0], name: value}] for value in values)], key=score)
        if self.cut or self._is_coarse(self._key(best)):
            best = self._race(self._key(best), count)
        if self.cut or self.served:
            short = ". The bound cut it short, so a better one may exist" if self.cut else ""
            self._say(f"done after {self.spent:,} {self.unit}{short}")
        return best

    def _get_field_grid(self) -> dict[str, list[Any]]:
        """Return the values to try for each field, or none if only `sample_action` can produce them."""
        try:
            return field_values(self.env.action_schema, fine=True)
        except CourseError:
            return {}

    def _get_scores(self, key: tuple[str, ...], count: int | None = None) -> list[float]:
        return [self.minimum_score if score is None else score for score in self.scores[key][:count]]

    def _is_coarse(self, leader: tuple[str, ...]) -> bool:
        """A win, a draw or a loss says little in one episode."""
        if not getattr(self.env, "race_constants", True):
            return False
        seen = {score for key in self.scores for score in self._get_scores(key)}
        return len(seen) <= len(OUTCOMES) or set(self._get_scores(leader)) <= OUTCOMES

    def _affordable(self, plans: Sequence[Plan], columns: Sequence[Sequence[Any]]) -> int:
        """Episodes for each candidate: as many as were asked for, unless that would use up half the bound."""
        keys = list(dict.fromkeys(map(self._key, plans)))
        for key in keys:
            self._mean(key, 1)
        expected = min(len(keys) + 2 * sum(map(len, columns)), math.prod(map(len, columns)))
        cost = self.spent / len(keys) * max(expected, len(keys))
        count = max(1, min(self.episodes, int(self.bound / 2 / cost)))
        self.cut = self.cut or count < self.episodes
        return count

    def _race(self, leader: tuple[str, ...], count: int) -> Plan:
        """Play more episodes of whichever candidates might still be the best, until one is left."""
        end = min(self.bound, self.spent + RACE_TURNS)
        keys = [leader, *(key for key, own in self.scores.items() if key != leader and len(own) >= count)]
        keys.sort(key=self._ranking(count))
        while count < len(self.seeds):
            keys = [key for key in keys if self._is_close(key, keys[0], count)]
            more = min(count, len(self.seeds) - count)
            left = end - self.spent
            costs = [more * self.costs[key] / max(1, len(self.scores[key])) for key in keys]
            # The rear is dropped so that later rounds have something left. The last two may use it all.
            while len(keys) > 2 and sum(costs) > left / 2:
                del keys[-1], costs[-1]
            if len(keys) < 2 or sum(costs) > left:
                break
            count += more
            keys.sort(key=self._ranking(count))
        return self.plans[keys[0]]

    def _ranking(self, count: int) -> Callable[[tuple[str, ...]], float]:
        return lambda key: -self._mean(key, count)

    def _is_close(self, key: tuple[str, ...], leader: tuple[str, ...], count: int) -> bool:
        pairs = zip(self._get_scores(leader, count), self._get_scores(key, count), strict=False)
        gaps = [a - b for a, b in pairs]
        if len(gaps) < count:
            return False
        gap = fmean(gaps)
        # One whole win is added to the spread: two that have not won yet are not known to be equal.
        return gap <= CLOSE * math.sqrt(1 + sum((own - gap) ** 2 for own in gaps)) / count

    def _key(self, plan: Plan) -> tuple[str, ...]:
        key = tuple(map(reply_text, plan))
        if key not in self.plans:
            self.plans[key] = plan
            self.scores[key] = []
            self.costs[key] = 0
        return key

    def _mean(self, key: tuple[str, ...], count: int) -> float:
        """The score on the first `count` seeds. A candidate that the bound leaves unplayed comes last."""
        scores = self.scores[key]
        while len(scores) < count:
            if self.spent >= self.bound:
                self.cut = True
                return -math.inf
            scores.append(self._play(key, len(scores)))
        return fmean(self._get_scores(key, count))

    def _play(self, texts: tuple[str, ...], number: int) -> float | None:
        sent = getattr(self.env, "requests", 0)
        seed = self.seeds[number]
        if self.served or self.env.live or number >= self.episodes:
            episode = Episode.start(self.env, seed)
        else:  # a fork is cheaper than a reset
            if seed not in self.starts:
                self.starts[seed] = Episode.start(self.env, seed)
            episode = self.starts[seed].fork()
        while not episode.done:
            episode.step(Reply(reply_text(planned(self.plans[texts], episode))))
        score = episode.score()
        self.minimum_score = min(self.minimum_score, score)
        cost = getattr(self.env, "requests", 0) - sent if self.served else len(episode.turns)
        self.spent = self.spent + cost
        self.costs[texts] = self.costs[texts] + cost
        if time.monotonic() - self.told > QUIET:
            self._say(f"{self.spent:,} of at most {self.bound:,} {self.unit}")
        return None if is_unscored(episode.turns) else score

    def _say(self, text: str) -> None:
        print(f"Searching {self.env.name} for the best constant: {text}.", file=sys.stderr, flush=True)
        self.told = time.monotonic()
