"""The class to make or to subclass. Its task decides between one building and a feeder of three."""

import inspect
from typing import Any, Self

from grpo_course.envs.building.feeder import FeederEnv
from grpo_course.envs.building.single import PREVIEWED as PREVIEWED, Preview as Preview, SingleBuilding


class BuildingEnv(SingleBuilding):
    """One building, or for the `feeder` task, a `FeederEnv` whose buildings are all of this class."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]  # all but the task, to make the next one with

    def __new__(cls, task: str | None = None, *args: Any, **options: Any) -> Any:
        if task == "feeder" and task in cls.tasks:
            return FeederEnv(template=cls("comfort", *args, **options))
        env = super().__new__(cls)
        env._arguments = (args, options)
        return env

    def for_task(self, task: str) -> Any:
        if task == self.task:
            return self
        if task == "feeder" and task in self.tasks:
            return FeederEnv(template=self._another("comfort"))
        return self._another(task)

    def _another(self, task: str) -> Self:
        first = next(iter(inspect.signature(self.__init__).parameters.values()), None)  # type: ignore[misc]
        if first and (first.name == "task" or first.kind is first.VAR_POSITIONAL):
            args, options = self._arguments
            other = type(self)(task, *args, **options)
            other.made_with = self.made_with
            other.hold = self.hold
        else:  # a subclass that picks its own task can't be asked for another, so a copy is moved to it
            other = self.fork()
            for name in ("action_schema", "system_prompt", "reply_tokens"):
                vars(other).pop(name, None)
            SingleBuilding.__init__(other, task, self.hold, self._hints)
        return other


FeederEnv.usual_building = BuildingEnv
