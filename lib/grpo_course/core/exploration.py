"""Keep the policy trying other replies, by holding its entropy to a schedule.

An entropy bonus loses its gradient once the policy is sure, which is just when it is needed. The pull,
-mean(log p) over the open choices, does not. No one weight for it suits every task, so a controller sets it.
"""

import math
from dataclasses import dataclass

FIRST_WEIGHT = 0.2
LEAST_WEIGHT = 0.05
MOST_WEIGHT = 2.0
PROPORTIONAL = 2.0  # how far the weight's logarithm moves for a shortfall, while it lasts
INTEGRAL = 0.1  # and how far it moves for good
MOST_SHARE = 4.0  # free text can have far more entropy than a group could show
LAST_SHARE = 0.3  # of the first target, at the run's end


@dataclass
class Exploration:
    """`start` is the entropy to begin with, as a share of the most that a group could show."""

    start: float
    settled: float = FIRST_WEIGHT
    shortfall: float = 0.0

    @property
    def weight(self) -> float:
        return min(MOST_WEIGHT, self.settled * math.exp(PROPORTIONAL * self.shortfall)) if self.start else 0.0

    def target(self, progress: float) -> float:
        return self.start * (1 - (1 - LAST_SHARE) * progress)

    def observe(self, share: float, progress: float) -> None:
        """Call after each step, with the entropy that it had and how much of the run is over."""
        self.shortfall = self.target(progress) - min(share, MOST_SHARE)
        self.settled = min(MOST_WEIGHT, max(LEAST_WEIGHT, self.settled * math.exp(INTEGRAL * self.shortfall)))
