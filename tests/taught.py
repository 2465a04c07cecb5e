"""A warm start that gives valid replies and ignores its prompt."""

from grpo_course import load_agent
from grpo_course.core.demonstrations import demonstrate, to_examples
from grpo_course.core.imitation import warm_start


def teach_the_format(env, profile, folder):
    agent = load_agent(profile)
    warm_start(agent, to_examples(env, demonstrate(env, "random", 0), 0))
    agent.save(folder)
    return folder
