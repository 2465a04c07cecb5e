"""What a seed stands for: the hidden faults, the misleading records, and a drill's schedule."""

import random
from dataclasses import dataclass
from itertools import product

from grpo_course.core.splits import SPLITS
from grpo_course.envs.incident.system import CURES, FAMILIES, NEEDS

MOST_DRILL_FAULTS = 4


@dataclass(frozen=True)
class Level:
    causes: int  # at the start
    late: int  # more, that arrive mid-episode
    herrings: int
    stale: float  # the share of articles and runbooks that give a wrong fix
    patience: int  # turns that stakeholders wait for news
    deadline: int
    limit: int


LEVELS = {
    "easy": Level(1, 0, 0, 0.0, 12, 8, 12),
    "medium": Level(1, 0, 1, 0.2, 9, 12, 18),
    "hard": Level(2, 0, 2, 0.4, 8, 17, 26),
    "nightmare": Level(2, 1, 3, 0.6, 6, 22, 34),
}
CURRICULUM = (
    *[{"easy": 1.0}] * 8,
    *[{"medium": 1.0}] * 6,
    *[{"hard": 1.0}] * 4,
    *[{"easy": 0.2, "medium": 0.3, "hard": 0.4, "nightmare": 0.1}] * 2,
)


@dataclass(frozen=True)
class Fault:
    service: str
    cause: str
    start: int = 0  # turns played when it strikes
    due: int | None = None  # only a drill's faults have deadlines of their own


@dataclass(frozen=True)
class Drill:
    """`faults` is how many more strike in each episode. With None, the seeds decide."""

    faults: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Scenario:
    level: Level
    guided: bool  # alerts name the root, logs name the failing part, and risky fixes are approved
    faults: tuple[Fault, ...]
    severity: str
    user: int  # who reported it
    herrings: dict[str, str]  # harmless warnings, by service
    articles: dict[str, str]  # the knowledge base's fix, by cause
    runbooks: dict[str, str]
    history: frozenset[str]  # causes that have been seen before

    @property
    def limit(self) -> int:
        return max([self.level.limit, *(fault.due + 4 for fault in self.faults if fault.due)])


def first_faults(seed: int) -> list[tuple[str, str]]:
    """The pairs of service and cause that can open this seed's incident. No pair is in two splits."""
    classes = (0,) if seed in SPLITS["test"] else (1,) if seed in SPLITS["validation"] else (2, 3, 4)
    pairs = product(enumerate(NEEDS), enumerate(CURES))
    return [(service, cause) for (i, service), (j, cause) in pairs if (i + j) % 5 in classes]


def make_scenario(task: str, seed: int, drill: Drill | None) -> Scenario:
    level = LEVELS[task]
    rng = random.Random(f"incident {task} {seed}")
    first = Fault(*rng.choice(first_faults(seed)))
    causes = list(CURES)
    others = rng.sample([name for name in NEEDS if name != first.service], level.causes - 1 + level.late)
    starts = [0] * (level.causes - 1) + [rng.randint(5, 9) for _ in range(level.late)]
    faults = [first, *(Fault(s, rng.choice(causes), start) for s, start in zip(others, starts, strict=True))]

    def advice() -> dict[str, str]:
        wrong = {cause: rng.choice([fix for fix in FAMILIES if fix != CURES[cause]]) for cause in causes}
        return {cause: wrong[cause] if rng.random() < level.stale else CURES[cause] for cause in causes}

    return Scenario(
        level=level,
        guided=task == "easy",
        faults=(*faults, *(_schedule(drill, level, seed) if drill else ())),
        severity=rng.choice(("low", "high")),
        user=rng.randint(100, 999),
        herrings={service: rng.choice(causes) for service in rng.sample(list(NEEDS), level.herrings)},
        articles=advice(),
        runbooks=advice(),
        history=frozenset(rng.sample(causes, 8)),
    )


def _schedule(drill: Drill, level: Level, seed: int) -> list[Fault]:
    rng = random.Random(f"drill {drill.seed} {seed}")
    start = level.deadline - 6
    faults = []
    for _ in range(drill.faults or rng.randint(1, MOST_DRILL_FAULTS)):
        start += rng.randint(3, 8)
        due = start + rng.randint(4, 8)
        faults.append(Fault(rng.choice(list(NEEDS)), rng.choice(list(CURES)), start, due))
    return faults
