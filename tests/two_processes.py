"""`grpo-course`, with each process saving its weights once GRPO is over. The first argument says where."""

import os
import sys

import torch
from grpo_course.cli import main
from grpo_course.engine.weights import copy_weights
from grpo_course.runs import run as pipeline

train = pipeline.train


def train_and_save(agent, *args, **kwargs):
    before, log = copy_weights(agent.model), train(agent, *args, **kwargs)
    torch.save((before, copy_weights(agent.model)), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    return log


pipeline.train = train_and_save
sys.exit(main(sys.argv[2:]))
