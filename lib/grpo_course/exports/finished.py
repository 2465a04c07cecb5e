"""A finished run, as every export begins with it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.envs.sources import Source
from grpo_course.models.agents import load_agent
from grpo_course.storage.reports import load_report
from grpo_course.storage.run_folder import RunFolder
from grpo_course.storage.trajectories import load_trajectories
from grpo_course.support.credentials import redact_secrets, restore_secrets
from grpo_course.support.errors import CourseError
from grpo_course.support.files import atomic_path


class FinishedRun(RunFolder):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        if not (self.path / "report.json").exists():
            raise CourseError(
                f"{self.path} has no report yet, and an export needs one. Finish the run first."
            )
        self.report = load_report(self.path)

    def test_episodes(self) -> list[Trajectory]:
        return load_trajectories(self.path / "episodes" / f"{self.final_policy}.jsonl")

    def load_agent(self) -> Agent:
        """On whatever this machine has, but in 4 bits if it was trained so."""
        device = "cuda" if self.profile.device == "cuda" and torch.cuda.is_available() else "cpu"
        backend = "bitsandbytes" if self.four_bit else "plain"
        profile = self.profile.but(backend=backend, device=device, shared_prefixes=False)
        return load_agent(profile, self.path / self.final_policy)

    def make_env(self) -> Env:
        """The run's environment or dataset, unless it has been edited since."""
        env = rebuild_env(self)
        current = redact_secrets(env.depends_on())
        then = self.record.get("depends_on", {})
        if changed := [name for name, now in current.items() if then.get(name, now) != now]:
            env.close()
            raise CourseError(
                f"Since {self.path} was trained, {' and '.join(changed)} changed. Undo that, or run the "
                "run's own command again with --accept-changes."
            )
        return self.as_met(env)


def rebuild_env(run: RunFolder) -> Env:
    """Build the environment that `run` recorded, requesting any secret among its arguments again."""
    source = Source.of_run(run.record)
    return replace(source, env_args=restore_secrets(source.env_args)).make()


def check_new(out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise CourseError(f"{out} already exists. Choose a new folder.")


@contextmanager
def stage_directory(output_directory: Path) -> Iterator[Path]:
    """Yield a path that becomes `output_directory` if the block succeeds, and is deleted if it fails."""
    with atomic_path(output_directory) as directory:
        try:
            yield directory
        except Exception as failure:
            # safetensors and tokenizers are written in Rust, and don't raise OSError for an I/O error.
            if "(os error " in str(failure):
                raise OSError(str(failure)) from failure
            raise


def whole_model(agent: Agent) -> Any:
    """An fp32 model with any adapter added in. A 4-bit run is merged into the 4-bit values that it saw."""
    if agent.profile.full_finetuning:
        return agent.model
    if not agent.backend.is_four_bit:
        return agent.model.merge_and_unload()
    from bitsandbytes.functional import dequantize_4bit

    changes = {
        m.base_layer: m.get_delta_weight("default") for m in agent.model.modules() if hasattr(m, "lora_A")
    }
    base = agent.model.unload()
    config = copy.deepcopy(base.config)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        value = base.get_parameter(name)
        layer = base.get_submodule(name.rpartition(".")[0])
        if hasattr(value, "quant_state"):
            value = dequantize_4bit(value.data, value.quant_state).float() + changes.get(layer, 0)
        weight.data.copy_(value.detach())
    return model
