"""Reports made from scores alone, for tests of what is said and drawn about them."""

import numpy as np
from grpo_course.core.episodes import Trajectory, Turn
from grpo_course.core.evaluation import make_report


def plays(scores, n=30, prompts=None, action=None, valid=True, task="t"):
    """One-turn episodes. Unless told otherwise, each has a prompt and an action of its own."""
    scores = np.broadcast_to(scores, n) if np.isscalar(scores) else scores
    prompts = range(len(scores)) if prompts is None else prompts

    def turn(prompt):
        did = {"move": action or f"m{prompt}"} if valid else None
        return Turn(f"p{prompt}", "reply", 0.0, {}, did, (), None if valid else "no JSON")

    return [
        Trajectory("e", task, seed, "", "", float(score), (turn(prompt),))
        for seed, (score, prompt) in enumerate(zip(scores, prompts, strict=True))
    ]


def report_of(**policies):
    return make_report({name: own if isinstance(own, list) else plays(own) for name, own in policies.items()})


def log_of(rewards, scores):
    health = dict.fromkeys(["valid", "no_spread", "truncated", "extra_text", "dependence"], 0.5)
    rows = zip(rewards, scores, strict=True)
    return [{"step": step, "reward": r, "score": s} | health for step, (r, s) in enumerate(rows, 1)]
