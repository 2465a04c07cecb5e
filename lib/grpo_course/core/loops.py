"""Plans that repeat extreme or sampled actions, for the audit. A server makes them for its clients."""

import random
from itertools import islice, product
from typing import Any

from grpo_course.core.env import Env
from grpo_course.core.schemas import field_values


def loops(env: Env) -> dict[str, list[dict[str, Any]]]:
    """One or two actions, repeated: the corners of a schema of scalars, or samples from any other."""
    if hasattr(env, "served_loops") and (served := env.served_loops()):
        return served
    rng = random.Random(0)
    pairs = [[env.sample_action(rng), env.sample_action(rng)] for _ in range(2)]
    if env.blind_plans():
        singles = {f"always sample {n}": [env.sample_action(rng)] for n in range(1, 5)}
        return singles | {f"two samples in turn, {n}": pair for n, pair in enumerate(pairs, 1)}
    values = field_values(env.action_schema, fine=True)
    ends = [_ends(options) for options in values.values()]
    pairs.insert(0, [dict(zip(values, end, strict=True)) for end in zip(*ends, strict=True)])
    constants = [dict(zip(values, corner, strict=True)) for corner in islice(product(*ends), 16)]
    if all(0 in options for options in values.values()):
        constants.insert(0, dict.fromkeys(values, 0))

    def label(action: dict[str, Any]) -> str:
        return "(" + ", ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in action.values()) + ")"

    singles = {f"always {label(action)}": [action] for action in constants}
    return singles | {" then ".join(map(label, pair)): pair for pair in pairs}


def _ends(options: list[Any]) -> tuple[Any, Any]:
    numeric = all(isinstance(option, int | float) for option in options)
    return (min(options), max(options)) if numeric else (options[0], options[-1])
