"""Compare the ways to give credit for a late reward: the same task and time, scored on validation seeds.

    python benchmarks/credit.py [--env ENV] [--minutes 2] [--seed 0]

Run it from the course's folder. docs/results.md holds the result.
"""

import argparse
import json
from statistics import fmean
from typing import Any

import grpo_course as course
from grpo_course.support.machine import hardware

WAYS: dict[str, dict[str, Any]] = {
    "recalled": {},
    "constant": {"continuation": "constant"},
    "own": {"continuation": "own"},
    "whole episodes": {"groups": "episodes"},
}
EPISODES = 30

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--env", default="benchmarks/shop.py:StockEnv")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    env = course.make_env(args.env)
    for way, changes in WAYS.items():
        agent = course.load_agent(course.get_profile("cpu", minutes=args.minutes, **changes), seed=args.seed)
        steps = len(course.train(agent, env, seed=args.seed))
        score = fmean(
            played.score for played in course.collect(env, agent, env.seeds("validation", EPISODES))
        )
        print(json.dumps({"way": way, "steps": steps, "score": score, "hardware": hardware()}), flush=True)
