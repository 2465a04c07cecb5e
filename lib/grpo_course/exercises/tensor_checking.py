"""Hold a learner's PyTorch function to a formula: its values and its gradient, on several random batches."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from grpo_course.exercises.checking import Answer, Check, Wrong, require

Formula = Callable[..., Tensor]
BATCHES = ((4, 5), (6, 3), (2, 7))  # replies and tokens


def batch(replies: int, tokens: int) -> dict[str, Tensor]:
    """Replies of unequal length, with ratios on both sides of the clip. Padding holds junk, as it may."""
    generator = torch.Generator().manual_seed(replies)

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator)

    logp = -0.5 - normal(replies, tokens).abs()
    lengths = torch.linspace(tokens, 1, replies).round()
    signs = torch.tensor([1.0, -1.0]).repeat(replies // 2)
    made = {
        "logp": logp.clone().requires_grad_(),
        "old_logp": logp - 0.3 * normal(replies, tokens) - 0.15 * signs[:, None],
        "ref_logp": logp + 0.5 * normal(replies, tokens),
        "mask": (torch.arange(tokens) < lengths[:, None]).float(),
        "advantages": signs * (0.5 + normal(replies).abs()),
        "logits": (2 * normal(replies, tokens, 9)).requires_grad_(),
        "tokens": torch.randint(9, (replies, tokens), generator=generator),
        "rewards": torch.cat([normal(replies, tokens), torch.ones(1, tokens)]),  # one group is a tie
    }
    allowed = (normal(replies, tokens, 9) > 0).scatter(-1, made["tokens"][..., None], True)
    return made | {"allowed": allowed}


def formula(arguments: str, right: Formula, slips: Mapping[str, Formula]) -> Check:
    """`arguments` names parts of a `batch`. `slips` maps advice to the likely mistake that calls for it."""

    def check(answer: Answer) -> None:
        for size in BATCHES:
            given, expected = (_outcome(function, arguments, size) for function in (answer, right))
            shapes = [tuple(value.shape) for value, _ in (given, expected)]
            require(shapes[0] == shapes[1], f"Its shape is {shapes[0]}, and should be {shapes[1]}.")
            if all(map(_close, given, expected)):
                continue
            for advice, slip in slips.items():
                require(not all(map(_close, given, _outcome(slip, arguments, size))), advice)
            require(given[0].isfinite().all(), "It gives NaN or infinity. Is something divided by zero?")
            if _close(given[0], expected[0]):
                raise Wrong("Its value is right and its gradient is not. Look at what is detached.")
            wrong = int((given[0] - expected[0]).abs().argmax())
            got, wanted = (value.flatten()[wrong] for value, _ in (given, expected))
            raise Wrong(f"On a random batch it gave {got:.4f} where the formula gives {wanted:.4f}.")

    return check


def _outcome(function: Answer, arguments: str, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Its result, and the gradient of that for the first argument."""
    made = batch(*size)
    inputs = [made[name] for name in arguments.split()]
    with torch.enable_grad():
        result = function(*inputs)
        require(isinstance(result, Tensor), f"Return a tensor, not {type(result).__name__}.")
        if result.requires_grad:
            result.backward(torch.linspace(1, 2, result.numel()).view(result.shape))
    gradient = torch.zeros_like(inputs[0]) if inputs[0].grad is None else inputs[0].grad
    return result.detach().float(), gradient


def _close(given: Tensor, expected: Tensor) -> bool:
    return given.shape == expected.shape and torch.allclose(given, expected, rtol=1e-3, atol=1e-3)
