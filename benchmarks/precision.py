"""How far each precision moves the real model's results from those of plain transformers, in fp32.

    python benchmarks/precision.py

It reads the building's recorded warm start. With CC=none it measures torch's kernels. docs/speed.md has the
results.
"""

import json

import grpo_course as course
import torch
from grpo_course.engine.engines import StockEngine, TreeEngine
from torch import Tensor
from workloads import states

PROMPTS, GROUP = 8, 4


def distance(found: Tensor, exact: Tensor) -> float:
    return ((found - exact).norm() / exact.norm()).item()


def main() -> None:
    agent = course.load_agent(course.get_profile("cpu"), course.recorded_run("building") / "warm_start")
    weights = [weight.requires_grad_() for name, weight in agent.model.named_parameters() if "lora_" in name]
    distinct = [agent.encode(episode.messages()) for episode in states("comfort", PROMPTS)]
    prompts = distinct * GROUP
    torch.manual_seed(0)
    replies = agent.engine.generate(prompts, 48, 1.0, agent.stop)
    advantages = torch.randn(len(replies), 1)

    def read(engine: StockEngine) -> tuple[Tensor, Tensor]:
        """Each token's log-probability, and a policy gradient, a prompt's replies at a time."""
        logps, gradient = [], torch.zeros(())
        for rows in (slice(first, None, PROMPTS) for first in range(PROMPTS)):
            table = engine.logprobs(prompts[rows], replies[rows])[0]
            parts = torch.autograd.grad((advantages[rows] * table).sum(), weights)
            gradient = gradient + torch.cat([part.flatten() for part in parts])
            logps += [row[: len(reply)] for row, reply in zip(table.detach(), replies[rows], strict=True)]
        return torch.cat(logps), gradient

    def under_the_adapter(engine: TreeEngine) -> Tensor:
        """The frozen layers' output at each prompt's last token."""
        assert engine.trunk
        engine.stack()
        return engine.trunk.hidden([engine.trunk.tree.add(prompt)[-1] for prompt in distinct])

    exact_logps, exact_gradient = read(StockEngine(agent.model))
    with torch.no_grad():
        plain = [agent.model(torch.tensor([prompt]), output_hidden_states=True) for prompt in distinct]
    layer = TreeEngine(agent.model).first_adapted
    hidden = torch.stack([output.hidden_states[layer][0, -1] for output in plain])
    results: dict[str, object] = {"prompts_differ_by": distance(hidden.mean(0).expand_as(hidden), hidden)}
    for engine in (TreeEngine(agent.model, precision) for precision in ("fp32", "bf16")):
        logps, gradient = read(engine)
        errors = (logps - exact_logps).abs()
        results[engine.computation] = {
            "mean_logp_error": errors.mean().item(),
            "largest_logp_error": errors.max().item(),
            "gradient_error": distance(gradient, exact_gradient),
            "hidden_state_moved_by": distance(under_the_adapter(engine), hidden),
        }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
