"""Attention over a tree, in which a token sees its ancestors and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_course.engine.fast.tree import Tree

BLOCK = 96  # the most queries in a block. Each block reads only the keys that one of its queries can see.
BLOCK_COST = 4000  # what starting one costs a CPU, in pairs of a query and a key
KEY_COST = 3  # and what picking a key out costs


class Rows:
    """Named buffers with a row per node. A pass writes its own rows in place, so nothing older is copied."""

    def __init__(self) -> None:
        self.buffers: dict[Any, Tensor] = {}

    def write(self, name: Any, start: int, rows: Tensor) -> Tensor:
        """Store `rows` from `start` on, and return all rows up to their end."""
        buffer = self.reserve(name, start, start + len(rows), rows, rows.shape[1:])
        buffer[start : start + len(rows)] = rows
        return buffer[: start + len(rows)]

    def reserve(self, name: Any, start: int, stop: int, like: Tensor, shape: Sequence[int]) -> Tensor:
        """A buffer that has the rows before `start`, and room up to `stop`."""
        buffer = self.buffers.get(name)
        if buffer is None or len(buffer) < stop:
            # Untouched pages take no memory on a CPU, so being generous there costs nothing.
            larger = like.new_empty((max(2 * stop, 1024 if like.is_cpu else 0), *shape))
            if buffer is not None:
                larger[:start] = buffer[:start]
            buffer = self.buffers[name] = larger
        return buffer


def rotary(tree: Tree, start: int, stop: int, decoder: Any) -> tuple[Tensor, Tensor]:
    """The cosines and sines of some nodes' positions, (nodes, 1, head size). Half the sines are negated."""
    positions = torch.tensor([tree.depths[start:stop]], device=decoder.device)
    cos, sin = (part[0, :, None] for part in decoder.rotary_emb(positions.float(), positions))
    first_half, second_half = sin.chunk(2, -1)
    return cos, torch.cat([-first_half, second_half], -1)


@dataclass
class Pass:
    """What each layer needs for a pass over consecutive nodes. Any earlier ones come from `cache`."""

    start: int
    blocks: list[tuple[slice, Tensor | slice, Tensor]]  # queries, the keys they can see, and the mask
    cos: Tensor
    sin: Tensor
    heads: int
    key_heads: int
    cache: Rows | None

    @classmethod
    def over(cls, tree: Tree, start: int, stop: int, decoder: Any, cache: Rows | None) -> "Pass":
        config = decoder.config
        device = decoder.device
        sharing = config.num_attention_heads // config.num_key_value_heads
        blocks: list[tuple[slice, Tensor | slice, Tensor]] = []
        everything = tree.visibility(start, stop)
        for first, last in _spans(tree, start, everything, BLOCK_COST if device.type == "cpu" else np.inf):
            visible = everything[first - start : last - start, :last]
            needed = np.flatnonzero(visible.any(0))
            few = len(needed) < 0.8 * last  # picking keys out costs a copy
            mask = np.where(visible[:, needed] if few else visible, np.float32(0), np.float32(-np.inf))
            keys = torch.from_numpy(needed).to(device) if few else slice(last)
            queries = slice(first - start, last - start)
            blocks.append((queries, keys, torch.from_numpy(mask.repeat(sharing, 0)).to(device)))
        cos, sin = rotary(tree, start, stop, decoder)
        return cls(start, blocks, cos, sin, config.num_attention_heads, config.num_key_value_heads, cache)

    def _rotated(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """After rotary encoding: the queries, and the keys beside the values, each (nodes, heads, size)."""
        sizes = [self.heads, self.key_heads]
        heads = qkv.view(len(qkv), self.heads + 2 * self.key_heads, -1)
        both, values = heads.split_with_sizes([sum(sizes), self.key_heads], 1)
        both = torch.addcmul(both * self.cos, both.roll(both.shape[-1] // 2, -1), self.sin)
        queries, keys = both.split_with_sizes(sizes, 1)
        return queries, torch.cat([keys, values], 1)

    def attend(self, name: Any, qkv: Tensor, scale: float) -> Tensor:
        """From each node's queries, keys and values, side by side, to (nodes, the queries' width)."""
        queries, keys_and_values = self._rotated(qkv)
        if self.cache is not None:
            keys_and_values = self.cache.write(name, self.start, keys_and_values)
        outputs = []
        for rows, keys, mask in self.blocks:
            k, v = _pick(keys_and_values, keys)[None].chunk(2, 1)
            q = _stacked(queries[rows], k.shape[1])[None]
            output = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
            outputs.append(_unstacked(output[0], rows))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1)

    def attend_backward(self, qkv: Tensor, scale: float, d_output: Tensor) -> Tensor:
        """The gradient of `attend`'s input."""
        with torch.enable_grad():
            qkv = qkv.detach().requires_grad_()
            heads = self._rotated(qkv)
        return torch.autograd.grad(heads, qkv, self._heads_backward(*heads, scale, d_output))[0]

    @torch.no_grad()
    def _heads_backward(
        self, queries: Tensor, keys_and_values: Tensor, scale: float, d_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Attention's weights are large to keep, and cheap to redo."""
        d_output = d_output.view(queries.shape)
        d_queries = []
        d_keys_and_values = torch.zeros_like(keys_and_values)
        for rows, keys, mask in self.blocks:
            k, v = _pick(keys_and_values, keys).chunk(2)
            q = _stacked(queries[rows], len(k)) * scale
            dy = _stacked(d_output[rows], len(k))
            weights = torch.baddbmm(mask, q, k.mT).softmax(-1)  # (key heads, stacked queries, keys)
            d_scores = (dy @ v.mT).mul_(weights)
            d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
            d_queries.append(_unstacked(d_scores @ k, rows))
            d_seen = torch.cat([d_scores.mT @ q, weights.mT @ dy]).transpose(0, 1)
            if isinstance(keys, slice):
                d_keys_and_values[keys].add_(d_seen)
            else:
                d_keys_and_values.index_add_(0, keys, d_seen.contiguous())
        return torch.cat(d_queries).mul_(scale).view(queries.shape), d_keys_and_values


def _spans(tree: Tree, start: int, visible: np.ndarray, block_cost: float) -> list[tuple[int, int]]:
    """Cut a pass into blocks: a subtree at a time, joined to the block before it where that costs less."""
    firsts = [start]
    for node in range(start + 1, start + len(visible)):
        if tree.parents[node] < firsts[-1] or node - firsts[-1] >= BLOCK // 2:
            firsts.append(node)

    def cost(queries: int, keys: np.ndarray) -> float:
        return block_cost + (queries + KEY_COST) * np.count_nonzero(keys)

    spans = list[tuple[int, int, np.ndarray]]()
    for first, last in pairwise([*firsts, start + len(visible)]):
        keys = np.asarray(visible[first - start : last - start].any(0))
        if spans and last - spans[-1][0] <= BLOCK:
            begun, _, earlier = spans[-1]
            if cost(last - begun, earlier | keys) <= cost(first - begun, earlier) + cost(last - first, keys):
                spans[-1] = begun, last, earlier | keys
                continue
        spans.append((first, last, keys))
    return [(first, last) for first, last, _ in spans]


def _pick(keys_and_values: Tensor, keys: Tensor | slice) -> Tensor:
    """As (2 * key heads, keys, head size)."""
    seen = keys_and_values[keys] if isinstance(keys, slice) else keys_and_values.index_select(0, keys)
    return seen.transpose(0, 1)


def _stacked(heads: Tensor, key_heads: int) -> Tensor:
    """Query heads that share a key head become extra rows, so that keys need no repeating."""
    count, _, size = heads.shape
    return heads.view(count, key_heads, -1).transpose(0, 1).reshape(key_heads, -1, size)


def _unstacked(stacked: Tensor, rows: slice) -> Tensor:
    """As (nodes, key heads, the width of the query heads that share one)."""
    return stacked.reshape(stacked.shape[0], rows.stop - rows.start, -1).transpose(0, 1)
