"""What a server on loopback adds to a GRPO step of the building, and whether the rewards are the same.

    python benchmarks/served.py [--steps N]

Close other programs first. docs/servers.md holds the result.
"""

import argparse
import json

import grpo_course as course
from grpo_course.core.env import Env
from grpo_course.support.machine import hardware


def measure(env: Env, steps: int) -> tuple[dict[str, float], list[float]]:
    """Seconds a step, leaving out the first, which also fills the pool of states."""
    profile = course.get_profile("cpu").but(steps=steps + 1, checkpoint_every=steps + 1)
    log = course.train(course.load_agent(profile, course.recorded_run() / "warm_start"), env)
    times = {
        "seconds": (log[-1]["seconds"] - log[0]["seconds"]) / steps,
        "scoring_seconds": sum(row["scoring_seconds"] for row in log[1:]) / steps,
    }
    return times, [row["reward"] for row in log]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps
    with course.Server("building") as server:
        local, local_rewards = measure(course.make_env("building"), steps)
        served, served_rewards = measure(course.connect(server.address), steps)
    result = {"in_process": local, "served": served, "added": served["seconds"] / local["seconds"] - 1}
    print(
        json.dumps(
            result | {"same_rewards": served_rewards == local_rewards, "hardware": hardware()}, indent=1
        )
    )
