"""Turn a script's trajectories into examples for the warm start."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Trajectory, collect
from grpo_course.core.holdout import skip_test_cases
from grpo_course.core.policies import BEST_SAMPLED, can_sample, check_scripted, legal_draws, scripted
from grpo_course.core.replies import reply_text
from grpo_course.core.splits import SPLITS
from grpo_course.support.errors import CourseError

DRAWS = 400
SAMPLED_TURNS = 400  # as many as a warm start reads. Each takes several forks to make.


@dataclass(frozen=True)
class Example:
    """A recorded turn, with what its script meant to say before noise was added."""

    episode: Episode
    reply: str
    intended: str
    noise: float

    @property
    def action(self) -> str:
        """What the script decided. A name that it only copied from the prompt is no decision."""
        action = self.episode.env.parse(self.intended).action or {}
        given = [None, *re.findall(r"\w+", self.episode.prompt)]
        return json.dumps({name: value for name, value in action.items() if value not in given})

    def possible_replies(self, rng: random.Random) -> Counter[str]:
        """What the noisy script might have said here, and how often."""
        env = self.episode.env
        draws = legal_draws(env, json.loads(self.intended), self.noise, rng, DRAWS) if self.noise else []
        return Counter([self.reply, *map(reply_text, draws)])


def choose_teachers(env: Env, wanted: Mapping[str, float]) -> dict[str, float]:
    """The scripts to imitate. Without a `teacher`, the best of sampled actions; without those, none."""
    if "teacher" in wanted and "teacher" not in env.scripts():
        if not can_sample(env):
            return {}
        wanted = {BEST_SAMPLED if name == "teacher" else name: share for name, share in wanted.items()}
    for name in wanted:
        check_scripted(env, name)
    return dict(wanted)


def demonstrate(
    env: Env,
    teacher: str | Mapping[str, float],
    noise: float,
    seed: int = 0,
    episodes: int = 100,
    curriculum: str = "none",
) -> list[Trajectory]:
    """A script's play on train seeds. Noise makes it visit more states and try every action.

    `teacher` may give several scripts a share each. Every trajectory keeps the name of its own.
    With a curriculum, the episodes follow its fixed schedule of tasks.
    """
    rng = random.Random(f"demonstrations {seed}")
    stages = Curriculum(env, curriculum)
    shares = {teacher: 1.0} if isinstance(teacher, str) else teacher
    played = []
    for number, chosen in enumerate(rng.sample(SPLITS["train"], episodes)):
        stages.follow(number, episodes)
        own = stages.draw(rng)
        (name,) = rng.choices(list(shares), list(shares.values()))
        played += collect(own, scripted(own, name, noise, seed), [skip_test_cases(own, chosen, rng)], name)
        if name == BEST_SAMPLED and sum(len(trajectory.turns) for trajectory in played) > SAMPLED_TURNS:
            break
    return played


def to_examples(env: Env, trajectories: Iterable[Trajectory], noise: float) -> list[Example]:
    """One example per valid turn. Each episode is replayed, to ask its script what it meant."""
    examples = []
    for trajectory in trajectories:
        own = env.for_task(trajectory.task) if env.curriculum else env
        script = scripted(own, trajectory.policy)
        episode = Episode.start(own, trajectory.seed)
        chance = 1.0 if trajectory.policy == "random" else noise
        for number, turn in enumerate(trajectory.turns, 1):
            if episode.prompt != turn.prompt:
                raise CourseError(
                    f"Seed {trajectory.seed}, turn {number}: {env.name}/{env.task} shows a different prompt "
                    "from the recorded one. Collect the trajectories again with this environment."
                )
            if turn.valid:
                intended = script([episode])[0].text
                examples.append(Example(episode.fork(), turn.reply, intended, chance))
            episode.step(turn.said)
    return examples
