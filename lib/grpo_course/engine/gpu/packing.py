"""Pack sequences so that a prefix which several share is stored, and computed, once.

Every operation of a transformer except attention acts on one token at a time, so it can run on the packed
tokens. Attention gathers them back into padded rows. No state passes between forward calls, so gradient
checkpointing works.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


@dataclass
class PackedBatch:
    token_ids: np.ndarray  # (token_count,)
    position_ids: np.ndarray  # (token_count,)
    token_indices: list[np.ndarray]  # for each input sequence, the packed index of each of its tokens
    # (row_count, max_length): `token_indices` of the sequences that are not a prefix of another one.
    row_indices: np.ndarray
    output_indices: np.ndarray  # (token_count,): each packed token's first index in the flattened rows
    device: torch.device
    use_checkpointing: bool = False

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """`token_ids`, `position_ids`, flattened `row_indices` and `output_indices`, on `device`."""
        arrays = self.token_ids, self.position_ids, self.row_indices.ravel(), self.output_indices
        return torch.from_numpy(np.concatenate(arrays)).to(self.device).split([len(a) for a in arrays])

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Causal attention from (1, heads, token_count, head_dim) to (1, token_count, heads, head_dim)."""
        _, _, row_indices, output_indices = self.tensors

        def gather_rows(states: Tensor) -> Tensor:
            states = states.squeeze(0).transpose(0, 1)
            # The only fused kernel of a T4 has no grouped-query attention.
            if (repeats := query.shape[1] // states.shape[1]) > 1:
                states = states[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
            return states.index_select(0, row_indices).unflatten(0, self.row_indices.shape).transpose(1, 2)

        # Padding is on the right, so the causal mask hides it from every real token.
        output = scaled_dot_product_attention(
            gather_rows(query), gather_rows(key), gather_rows(value), is_causal=True, scale=scale
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, output_indices)[None]


def pack_sequences(sequences: Sequence[Sequence[int]], device: torch.device) -> PackedBatch:
    """In descending order, a sequence shares its longest common prefix with the row before it."""
    keys = [tuple(sequence) for sequence in sequences]
    indices_by_sequence: dict[tuple[int, ...], np.ndarray] = {}
    rows: list[np.ndarray] = []
    token_ids, position_ids = list[np.ndarray](), list[np.ndarray]()
    previous_ids = previous_indices = np.zeros(0, dtype=np.int64)
    token_count = 0
    for key in sorted(set(keys), reverse=True):
        ids = np.array(key, dtype=np.int64)
        overlap = min(len(ids), len(previous_ids))
        mismatches = np.flatnonzero(ids[:overlap] != previous_ids[:overlap])
        prefix_length = int(mismatches[0]) if len(mismatches) else overlap
        new_indices = np.arange(token_count, token_count + len(ids) - prefix_length)
        indices_by_sequence[key] = np.concatenate([previous_indices[:prefix_length], new_indices])
        if len(new_indices):
            previous_ids, previous_indices = ids, indices_by_sequence[key]
            rows.append(previous_indices)
            token_ids.append(ids[prefix_length:])
            position_ids.append(np.arange(prefix_length, len(ids)))
            token_count += len(new_indices)
    row_indices = pad_indices(rows, max(map(len, rows)))
    output_indices = [row * row_indices.shape[1] + positions for row, positions in enumerate(position_ids)]
    return PackedBatch(
        np.concatenate(token_ids),
        np.concatenate(position_ids),
        [indices_by_sequence[key] for key in keys],
        row_indices,
        np.concatenate(output_indices),
        device,
    )


def pad_indices(rows: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Right-pad each row to `length` with index 0."""
    padded = np.zeros((len(rows), length), dtype=np.int64)
    for padded_row, row in zip(padded, rows, strict=True):
        padded_row[: len(row)] = row
    return padded
