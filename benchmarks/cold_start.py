"""Print a cold start for reasoning-gym's `chain_sum`, as in lesson 13: easy sums, of which a third think.

    python benchmarks/cold_start.py > cold_start.jsonl

docs/results.md has the run that begins from it. It needs the `reasoning-gym` extra.
"""

import json

import grpo_course as course
from grpo_course.envs.reasoning import ReasoningEnv

EXAMPLES = 120


def working(expression: str) -> str:
    """For "5 - 2 + 9", it is "5 - 2 = 3, 3 + 9 = 12"."""
    first, *rest = expression.split()
    total, steps = int(first), []
    for sign, term in zip(rest[::2], rest[1::2], strict=True):
        steps.append(f"{total} {sign} {term} = {total + int(sign + term)}")
        total += int(sign + term)
    return ", ".join(steps)


if __name__ == "__main__":
    env = ReasoningEnv("chain_sum", min_terms=3, max_terms=3, max_digits=1)
    for seed in course.seeds("train", EXAMPLES):
        row = env.row_for(seed)
        thought = "" if seed % 3 else f"<think>{working(row['metadata']['expression'])}</think>"
        print(json.dumps({"prompt": row["prompt"], "reply": thought + row["answer"]}))
