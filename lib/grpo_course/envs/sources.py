"""An environment as plain data: what a command line says about it, and what a run keeps to make it again."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.envs import BUILT_IN, is_address, is_outside, make_env
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.envs.scorers import SCORERS
from grpo_course.envs.tables import is_table
from grpo_course.envs.with_tools import ToolEnv
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import load_function, split_weight


@dataclass(frozen=True)
class Source:
    env: str
    task: str | None = None
    env_args: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)  # options for `connect`
    system: str | None = None
    scores: list[str] = field(default_factory=list)  # each a ready scorer or FILE.py:NAME, maybe with =WEIGHT
    tools: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # prompt_column and answer_column

    @classmethod
    def of_run(cls, record: Mapping[str, Any]) -> "Source":
        """From a run's `run.json`."""
        if "source" in record:
            return cls(**record["source"])
        if record["env"] in BUILT_IN:
            return cls(record["env"], record["task"])
        raise CourseError(
            f"This run doesn't say where its environment, {record['env']}, comes from. If it was started by "
            "`grpo-course run`, run that command once more: it records that, and trains nothing again."
        )

    def make(self) -> Env:
        if self.server and not is_address(self.env):
            raise CourseError(
                f"--{next(iter(self.server)).replace('_', '-')} is only for a server's address."
            )
        is_env = self.env in BUILT_IN or ".py:" in self.env or is_outside(self.env) or is_address(self.env)
        if (is_table(self.env) and not self.scores and not is_env) or (self.scores and is_env):
            raise CourseError(
                f"A file or dataset of prompts goes together with --score: {', '.join(SCORERS)} or "
                "FILE.py:function. To add to an environment's reward, use --reward."
            )
        if (self.tools or self.columns) and not self.scores:
            raise CourseError("--tool, --prompt-column and --answer-column are for prompts, with --score.")
        env = self._prompts() if self.scores else self._environment()
        env.made_from = asdict(self._anywhere())
        return env

    def _environment(self) -> Env:
        if is_address(self.env):
            from grpo_course.remote.client import connect

            env = connect(self.env, self.task, reset_args=self.env_args, **self.server)
        else:
            env = make_env(self.env, self.task, **self.env_args)
        if self.system is not None:
            env.system_prompt = self.system
            if Episode.start(env, 0).env.system_prompt != self.system:
                raise CourseError(
                    f"{env.name} sets its own system prompt at each reset, so --system has no effect."
                )
        return env

    def _prompts(self) -> Env:
        names, weights = zip(*map(split_weight, self.scores), strict=True)
        functions = [load_function(name) if ":" in name else name for name in names]
        options: dict[str, Any] = {"weights": weights, "load_options": self.env_args, **self.columns}
        if self.tools:
            return ToolEnv(
                self.env, functions, list(map(load_function, self.tools)), self.system or "", **options
            )
        return PromptsEnv(self.env, functions, self.system or "", **options)

    def _anywhere(self) -> "Source":
        """With whole paths, so that it can be made from any folder."""

        def whole(name: str) -> str:
            file, colon, rest = name.rpartition(":") if ".py:" in name else (name, "", "")
            is_path = (colon or (name == self.env and self.scores)) and Path(file).exists()
            return f"{Path(file).resolve()}{colon}{rest}" if is_path else name

        return replace(
            self,
            env=whole(self.env),
            scores=list(map(whole, self.scores)),
            tools=list(map(whole, self.tools)),
        )
