"""From logits to the few log-probabilities that a loss needs.

With a column for every token, the logits are the largest tensor of a step. Autograd would make five more of
that size. This works in their place instead, a few rows at a time, so that those stay in the CPU's cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def compute_statistics(
    logits: Tensor, temperature: float, rows: Tensor, columns: Tensor, candidate_counts: list[int] | None
) -> Tensor:
    """Stack the log-probability and the entropy at each (row, column). This overwrites `logits`.

    With `candidate_counts`, a row's candidates are that many of its likeliest columns. The entropy of the
    uniform distribution over them, and its cross-entropy with the model's, are then stacked too.
    """
    if candidate_counts is None:
        logps, entropy = look_up(logits, temperature, rows, columns)
        return torch.stack([logps, entropy[rows]])
    max_count = max(candidate_counts)
    counts = torch.tensor(candidate_counts, device=logits.device)
    candidates = logits.detach().topk(max_count).indices
    candidate_rows = torch.arange(len(logits), device=logits.device).repeat_interleave(max_count)
    logps, entropy = look_up(
        logits, temperature, torch.cat([rows, candidate_rows]), torch.cat([columns, candidates.flatten()])
    )
    is_padding = torch.arange(max_count, device=logits.device) >= counts[:, None]
    cross_entropy = -logps[len(rows) :].view_as(candidates).masked_fill(is_padding, 0.0).sum(-1) / counts
    return torch.stack([logps[: len(rows)], entropy[rows], counts.log()[rows], cross_entropy[rows]])


def pad_by_reply(statistics: Tensor, replies: Sequence[Sequence[int]]) -> Tensor:
    """From (statistics, all tokens) to (statistics, replies, longest reply), padded with zeros."""
    by_reply = statistics.T.split([len(reply) for reply in replies])
    return pad_sequence(list(by_reply), batch_first=True).permute(2, 0, 1).contiguous()


def look_up(logits: Tensor, temperature: float, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability at each (row, column), and each row's entropy. It overwrites `logits`."""
    return _LookUp.apply(logits, temperature, rows, columns)


def _rows_at_a_time(table: Tensor) -> int:
    return 4 if table.is_cpu and table.shape[1] > 4096 else 256


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, temperature: float, rows: Tensor, columns: Tensor
    ) -> tuple[Tensor, Tensor]:
        table = logits.detach()
        entropies = []
        for part in table.split(_rows_at_a_time(table)):
            part.copy_(part.div_(temperature).log_softmax(-1))
            entropies.append(-torch.linalg.vecdot(part.exp(), part.clamp(min=-1e4)))
        entropy = torch.cat(entropies)
        ctx.temperature = temperature
        ctx.save_for_backward(table, rows, columns)
        ctx.mark_non_differentiable(entropy)
        return table[rows, columns], entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient takes the table's place, so autograd refuses a second backward pass."""
        table, rows, columns = ctx.saved_tensors
        size = _rows_at_a_time(table)
        parts = table.split(size)
        homes = rows // size
        cells = homes.argsort(stable=True).split(homes.bincount(minlength=len(parts)).tolist())
        for part, here in zip(parts, cells, strict=True):
            d_part = torch.zeros_like(part)
            d_part.index_put_((rows[here] % size, columns[here]), grads[0][here], accumulate=True)
            d_part = torch.ops.aten._log_softmax_backward_data(d_part, part, -1, part.dtype)
            torch.div(d_part, ctx.temperature, out=part)
        return table, None, None, None
