"""Send each customer's message to the right team. Change anything: it is here to be replaced."""

import random
from typing import Literal

from grpo_course import Action, Env, Step

# 24 products and 9 messages make 216 cases. A run holds 50 of them out of training, for its test.
PRODUCTS = [
    *("lamp", "kettle", "printer", "camera", "radio", "heater", "router", "speaker"),
    *("toaster", "monitor", "laptop", "blender", "fan", "drill", "keyboard", "fridge"),
    *("oven", "tablet", "scanner", "projector", "mixer", "freezer", "phone", "dishwasher"),
]
MESSAGES = {
    "billing": ["I was charged twice for my {}.", "Please refund the {}.", "The invoice for my {} is wrong."],
    "repairs": ["My {} won't turn on.", "The {} makes a loud noise.", "My {} broke after a week."],
    "delivery": [
        "My {} never arrived.",
        "Where is the {} that I ordered?",
        "The {} went to the wrong house.",
    ],
}


class Route(Action):
    team: Literal["billing", "repairs", "delivery"]


class EnvTitle(Env):
    name = "env_name"
    action_schema = Route
    system_prompt = 'Route the message. Reply in JSON: "team", one of billing, repairs, delivery.'

    def reset(self, seed: int) -> str:
        rng = random.Random(seed)  # all chance comes from the seed
        self.team = rng.choice(sorted(MESSAGES))
        return rng.choice(MESSAGES[self.team]).format(rng.choice(PRODUCTS))

    def step(self, reply: str) -> Step:
        parsed = self.parse(reply)  # its action is None if the reply is invalid
        return Step.of(parsed, prompt="", reward=float(parsed.action == {"team": self.team}), done=True)
