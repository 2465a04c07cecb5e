"""Origami: write the crease pattern that folds a sheet of paper into a target shape."""

from grpo_course.envs.origami.env import OrigamiEnv
from grpo_course.envs.origami.fold_format import read_fold, to_pattern, write_fold
from grpo_course.envs.origami.folding import check, fold

__all__ = ["OrigamiEnv", "check", "fold", "read_fold", "to_pattern", "write_fold"]
