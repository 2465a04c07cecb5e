"""Keep the module paths of version 0.1 importable, for programs and pickles that name them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "grpo_course."
# Each old module, and where its names are now. An old package has none of its own.
MOVED = {
    "display": "",
    "evaluation": "",
    "pipeline": "",
    "rewards": "",
    "trajectories": "",
    "checker": "checks.contract",
    "cli.commands": "cli.checkups cli.playing cli.training cli.exporting",
    "cli.evaluate": "cli.scoring",
    "cli.shared": "cli.options",
    "display.model_card": "exports.model_card",
    "display.monitor": "views.monitor",
    "display.plots": "views.plots",
    "display.prefixes": "views.prefixes",
    "display.tables": "views.tables",
    "display.transcripts": "views.masks",
    "display.widgets": "views.widgets",
    "doctor": "checks.doctor",
    "env": "core.env core.splits core.schemas core.capabilities",
    "errors": "support.errors",
    "evaluation.behaviour": "core.behaviour",
    "evaluation.intervals": "core.intervals",
    "evaluation.ranking": "reward_models.ranking",
    "evaluation.report": "core.evaluation storage.reports core.verdict",
    "export": "exports.folder",
    "figures": "support.figures",
    "files": "support.files",
    "pipeline.inputs": "runs.inputs",
    "pipeline.lessons": "runs.lessons",
    "pipeline.reward_model": "runs.reward_stages",
    "pipeline.run": "runs.run",
    "replies": "core.replies",
    "rewards.audit": "checks.audit",
    "rewards.blend": "core.rewards",
    "rewards.learned": "reward_models.learned",
    "rewards.states": "reward_models.labelled_states",
    "training.agent": "core.agent models.agents",
    "training.backends": "engine.backends",
    "training.checkpoints": "storage.checkpoints engine.weights",
    "training.engine": "engine.engines",
    "training.grpo": "training.loop training.config",
    "training.loading": "models.loading",
    "training.machine": "support.machine",
    "training.pace": "checks.pace",
    "training.preflight": "checks.preflight",
    "training.processes": "engine.processes",
    "training.profiles": "settings.profiles settings.groups",
    "training.run_folder": "storage.run_folder storage.logs",
    "training.states": "training.state_pool",
    "training.tiny": "models.tiny",
    "training.trainer": "engine.bridge",
    "training.warm_start": "core.imitation",
    "trajectories.curriculum": "core.curriculum",
    "trajectories.demonstrations": "core.demonstrations",
    "trajectories.episodes": "core.episodes",
    "trajectories.policies": "core.policies",
    "trajectories.storage": "storage.trajectories",
    "trajectories.transcripts": "storage.transcripts",
    "user_code": "support.user_code",
}


class OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        homes = MOVED.get(name.removeprefix(PACKAGE)) if name.startswith(PACKAGE) else None
        return None if homes is None else ModuleSpec(name, self, is_package=not homes)

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.removeprefix(PACKAGE)].split():
            names = vars(importlib.import_module(PACKAGE + home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def install() -> None:
    """Ahead of Python's own finder, which would take a leftover `__pycache__` folder for an old package."""
    sys.meta_path.insert(0, OldPaths())
