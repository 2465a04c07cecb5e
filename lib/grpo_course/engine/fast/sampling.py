"""Sample replies by growing the tree, and guess their fixed parts ahead so that few passes are needed."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from grpo_course.engine.fast.drafts import Drafter
from grpo_course.engine.fast.tree import Tree


def check_finite(logits: torch.Tensor) -> None:
    if not logits.amax(-1).isfinite().all():
        raise FloatingPointError(
            "The model's logits are not finite. If it was training, lower the learning rate."
        )


def _choices(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """For greedy decoding, each row's best token. For sampling, its cumulative probabilities."""
    if temperature:
        check_finite(logits)
        return (logits / temperature).softmax(-1).cumsum(-1).cpu()
    # On a CPU, numpy's argmax is ten times as fast as torch's. Both take a NaN for the largest.
    best = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    check_finite(logits.gather(1, best[:, None]))
    return best.cpu()


def sample(
    tree: Tree,
    logits_at: Callable[[list[int]], Iterable[torch.Tensor]],
    drafter: Drafter,
    prompts: Sequence[Sequence[int]],
    uniforms: torch.Tensor,
    temperature: float,
    stop: Collection[int],
) -> list[list[int]]:
    """One reply per prompt. `uniforms` holds a uniform number for each token that may be sampled.

    `logits_at` gives a row for each node, in as many parts as it likes.
    A draft only puts nodes in the tree early. Every token is still drawn from the model's own
    distribution with its own die, so a wrong guess wastes some work and changes no reply.
    """
    limit = uniforms.shape[1]
    tips = {row: tree.add(prompt)[-1] for row, prompt in enumerate(prompts)}  # of unfinished replies
    replies: list[list[int]] = [[] for _ in prompts]
    while tips:
        ahead = dict.fromkeys(tips.values())
        for row, tip in tips.items():
            draft = drafter.draft(replies[row], limit - len(replies[row]) - 1, stop, len(tips))
            ahead |= dict.fromkeys(tree.add(draft, tip))
        table = (row for logits in logits_at(list(ahead)) for row in _choices(logits, temperature))
        choices = dict(zip(ahead, table, strict=True))

        for row, reply in enumerate(replies):
            while tips.get(row) in choices:
                choice = choices[tips[row]]
                if temperature:
                    choice = torch.searchsorted(choice, (1 - uniforms[row, len(reply)]) * choice[-1])
                reply.append(int(choice))
                if reply[-1] in stop or len(reply) == limit:
                    del tips[row]
                else:
                    tips[row] = tree.add(reply[-1:], tips[row])[0]
    for reply in replies:
        drafter.learn(reply)
    return replies
