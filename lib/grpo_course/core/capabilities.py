"""What an environment may offer beyond the contract. Skip this file until you need one of them.

`Env` inherits a default for each: nothing, or an error that says what is missing. To offer a capability,
override its members in your own class. The last two are taken on by inheriting from them as well.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, cast

from pydantic import BaseModel

from grpo_course.core.replies import Reply
from grpo_course.core.schemas import field_values
from grpo_course.core.splits import seeds
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import code_digest, digest

if TYPE_CHECKING:
    from grpo_course.core.env import Env, Step

# A scripted policy: it looks at an environment and returns an action.
Script = Callable[[Any], dict[str, Any]]


class Scripts:
    """Policies written by hand: teachers to imitate, baselines to beat, and cheats for the audit."""

    continuation: str | None = None  # the script that plays on when a reward looks ahead
    horizon: int = 0  # how many of the continuation's turns count towards a reply's step reward

    def scripts(self) -> dict[str, Script]:
        """This environment's own policies by name, such as `teacher`, `heuristic` and `planner`."""
        return {}

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        """Candidates for `constant`: lists of actions, each played in a loop whatever the prompt says.

        With none, a grid over the schema's fields is searched, which needs every field to be a scalar.
        """
        return []

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        """Ways to game this environment, for the audit: scripts that return an action or a reply's text."""
        return {}


class Sampling:
    """Random actions, for the `random` baseline and for noise. The schema gives these by default."""

    action_schema: type[BaseModel]

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        """A legal action that ignores the observation."""
        return {name: rng.choice(values) for name, values in field_values(self.action_schema).items()}

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        """A well-formed action like `action`, in which each choice is random with chance `noise`."""
        return action | {key: value for key, value in self.sample_action(rng).items() if rng.random() < noise}

    def noisy(
        self, action: dict[str, Any], noise: float, rng: random.Random, count: int = 1
    ) -> list[dict[str, Any]]:
        """Some draws of `explore`, or with a `noise` of 1, of `sample_action`."""
        return [
            self.sample_action(rng) if noise == 1 else self.explore(action, noise, rng) for _ in range(count)
        ]


class Curricula:
    """Several tasks, and an order to train on them in."""

    task: str
    made_with: Mapping[str, Any] = {}  # the options that `make_env` gave the class
    tasks: tuple[str, ...] = ("default",)  # the first is the default
    curriculum: Sequence[Mapping[str, float]] = ()  # rounds of training, each a share for some tasks
    themes: Mapping[str, Sequence[str]] = {}  # kinds of skill, each with the tasks that call for it

    def for_task(self, task: str) -> Self:
        """The same environment on another of its tasks. Override it if the class takes more arguments."""
        if task == self.task:
            return self
        kind: Any = type(self)
        other = kind(task, **self.made_with)
        other.made_with = self.made_with
        return other


class Drills:
    """Trouble that training never met, to test a policy on."""

    name: str

    def with_drill(self, faults: int | None = None, seed: int = 0) -> Self:
        """A copy whose episodes meet a hidden schedule of further trouble."""
        raise CourseError(f"{self.name} has no drills.")


class Sandboxes:
    """Play against the real thing, in place of its simulation."""

    name: str
    live: bool = False  # a live one can't be forked, so it plays one episode at a time
    has_validated_forks: bool = False  # set by `validate_forks`, so that it runs once

    def sandbox(self) -> AbstractContextManager[Self]:
        """A live copy, which acts on real processes for as long as the `with` block lasts."""
        raise CourseError(f"{self.name} has no sandbox.")


class SelfPlay:
    """States for a reward model to learn from, and to be played on."""

    name: str

    def self_play(self, seed: int) -> list[dict[str, Any]]:
        """One game's rows for a reward model to learn from: `state_text`, `power`, `reply` and `reward`."""
        raise CourseError(f"{self.name} has no self-play. Give a states file or a trained reward model.")

    def restate(self, reply: str) -> str:
        """A reply to the present prompt, as a reward model should read it."""
        return reply

    def on_states(self, prompts: Sequence[str], judge: Callable[[str, str], float]) -> "Env":
        """An environment whose prompts are a user's own states, and whose score is `judge(prompt, reply)`."""
        return cast("Env", self)


class Reporting:
    """What a report shows beside the score."""

    name: str
    score_is_a_share: bool = True  # false lets `score` be any finite number
    score_name: str = ""  # where there are several rewards, the one that the score is
    note: str = ""  # a caveat, printed beside results

    def metrics(self) -> dict[str, float]:
        """Figures about the episode, by name, that reports show beside the score."""
        return {}

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A figure of some trajectories from one seed."""
        raise CourseError(f"{self.name} has no drawing.")


class Tuning:
    """Departures from the way that every environment is trained."""

    recipe: Mapping[str, Any] = {}  # training settings that suit it better than the defaults
    penalties: Sequence[str] = ()  # parts of a step that are added to the training reward as they are
    penalises_once = False  # they are for the whole episode, so its length doesn't water them down

    def seeds(self, split: str, count: int) -> range:
        """The first seeds of a split. An environment with few episodes may give fewer than were asked for."""
        return seeds(split, count)


class Serving:
    """For an environment that is behind a server, or will be put behind one."""

    peeking: Sequence[str] = ("planner",)  # scripts that see hidden state, which a server keeps to itself
    retries: int | None = None  # behind a server: how many requests have had to be repeated

    def map[T](self, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
        """Do some work for each of many episodes. An environment that waits on a server overlaps it."""
        return [function(*row) for row in zip(*columns, strict=True)]

    def close(self) -> None:
        """Let go of any processes or connections."""


class Versioning:
    """How a run folder knows that its environment is still the one that it trained on."""

    system_prompt: str

    made_from: Mapping[str, Any] = {}  # a `Source`, as a dict, for a run to make it again

    def depends_on(self) -> dict[str, str]:
        """What a run's results depend on, by name. A run folder notices when any of these values changes."""
        own = [kind for kind in type(self).__mro__[:-2] if not kind.__module__.startswith("grpo_course.")]
        return {
            "the environment's code": digest(list(map(code_digest, own))),
            "the system prompt": digest(self.system_prompt),
        }

    def as_in_version_1(self) -> Self:
        """The environment as a run in version 1 of the format met it, where that differs."""
        return self


class Capabilities(
    Scripts, Sampling, Curricula, Drills, Sandboxes, SelfPlay, Reporting, Tuning, Serving, Versioning
):
    """All of them, with their defaults."""


class Conversational(ABC):
    """For an environment that keeps the chat itself: one with examples before its prompt, or with tools."""

    @abstractmethod
    def conversation(self) -> list[dict[str, Any]]:
        """All the messages that the model is to see now."""

    def retell(self, exchange: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages that it would have shown for a transcript's user and assistant turns."""
        system = cast("Env", self).system_prompt
        return [{"role": "system", "content": system}, *exchange] if system else exchange

    def dataset_row(self) -> Mapping[str, Any]:
        """The columns that a reward function in TRL's form is given."""
        return {}


class HearsReplies(ABC):
    """For an environment that wants more than a reply's text: its tokens, and what it said if cut off."""

    @abstractmethod
    def hear(self, reply: Reply) -> "Step":
        """Played in place of `step`."""
