"""Decode a batch with a key-value cache at fixed addresses, so that each step is one CUDA graph replay."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from grpo_course.engine.fast.sampling import check_finite
from grpo_course.engine.gpu.graphs import GraphCache
from grpo_course.engine.gpu.modules import clone_module, get_active_adapters, run_decoder
from grpo_course.engine.gpu.packing import PackedBatch, pack_sequences, pad_indices

LENGTH_MULTIPLE = 128  # cache lengths are rounded up to this, and batch sizes to a power of two
SYNC_INTERVAL = 8  # decode steps between two checks of whether every row has finished
CHUNK_LENGTH = 8  # forced tokens per row in one replay
MAX_BATCH_SHAPES = 32  # that keep their buffers and graphs

KeyValueCache = dict[int, list[Tensor]]  # by layer: keys and values, each (slots, heads, head_dim)


def get_cache_length(token_count: int) -> int:
    return -(-(token_count + CHUNK_LENGTH) // LENGTH_MULTIPLE) * LENGTH_MULTIPLE


@dataclass
class PrefillLayout:
    """Attention over packed prompts, which also copies their keys and values into every row of the cache."""

    packed: PackedBatch
    cache: KeyValueCache
    slot_count: int
    source_indices: Tensor  # the packed token for each slot in use. Padding is masked, but must be finite.
    use_checkpointing: bool = False

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        states = [tensor[0].transpose(0, 1) for tensor in (key, value)]
        if layer_index not in self.cache:
            self.cache[layer_index] = [s.new_empty(self.slot_count, *s.shape[1:]) for s in states]
        for cached, new in zip(self.cache[layer_index], states, strict=True):
            torch.index_select(new, 0, self.source_indices, out=cached[: len(self.source_indices)])
        return self.packed.compute_attention(layer_index, query, key, value, scale)


@dataclass
class DecodeLayout:
    """Attention from each row's new tokens to that row of the cache."""

    cache: KeyValueCache
    slot_indices: Tensor  # (batch_size * new_tokens,)
    mask: Tensor  # additive, (batch_size, 1, new_tokens, cache_length)
    use_checkpointing: bool = False
    masks: dict[int, Tensor] = field(default_factory=dict)  # repeated for the query heads of one key head

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        batch_size, _, token_count, cache_length = self.mask.shape
        rows = []
        for cached, new in zip(self.cache[layer_index], (key, value), strict=True):
            cached.index_copy_(0, self.slot_indices, new.transpose(1, 2).flatten(0, 1))
            rows.append(cached[: batch_size * cache_length].unflatten(0, (batch_size, -1)).transpose(1, 2))
        # Query heads that share a key head become extra query positions, so the cache is read once.
        repeats = query.shape[1] // key.shape[1]
        if repeats not in self.masks:
            self.masks[repeats] = self.mask.repeat(1, 1, repeats, 1)
        grouped_query = query.reshape(batch_size, key.shape[1], repeats * token_count, -1)
        output = scaled_dot_product_attention(
            grouped_query, rows[0], rows[1], attn_mask=self.masks[repeats], scale=scale
        )
        return output.reshape(batch_size, query.shape[1], token_count, -1).transpose(1, 2)


class DecodeBuffers:
    """The inputs and outputs of the graphs for one batch size and cache length."""

    def __init__(self, batch_size: int, cache_length: int, hidden_states: Tensor, vocab_size: int) -> None:
        zeros = partial(torch.zeros, device=hidden_states.device)
        self.shape = batch_size, cache_length
        self.hidden_states = hidden_states.new_zeros(batch_size, hidden_states.shape[-1])  # of the last token
        self.lengths = zeros(batch_size, 1, dtype=torch.long)
        self.output_ids = zeros(batch_size, cache_length, dtype=torch.long)  # by position
        self.chunk = zeros(batch_size, 1 + CHUNK_LENGTH, dtype=torch.long)  # a count, then forced tokens
        self.is_finished = zeros(batch_size, dtype=torch.bool)
        self.is_stop_token = zeros(vocab_size, dtype=torch.bool)
        self.temperature = zeros(())
        self.logit_sums = zeros(batch_size, 1)  # of each step's largest logit: not finite if any was not
        self.positions = torch.arange(cache_length, device=hidden_states.device)
        self.row_offsets = torch.arange(batch_size, device=hidden_states.device)[:, None] * cache_length


class GraphSampler:
    """Call `update_weights` before each batch, and then `sample` or, repeatedly, `extend`.

    It runs outside autocast, whose cached casts a graph would read after they are freed. Weights that are
    not in `dtype`, such as an fp32 adapter, get a copy at a fixed address instead.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.graphs = GraphCache(model.device)
        self.adapter_layer = next((m for m in model.modules() if isinstance(m, BaseTunerLayer)), None)
        self.source_weights: list[Tensor] = []
        self.signature: Any = None
        self.sequences: list[list[int]] = []  # the tokens in each row of the cache
        self._reset_cache(0)

    def _reset_cache(self, slot_count: int) -> None:
        self.graphs.graphs.clear()
        self.cache: KeyValueCache = {}
        self.slot_count = slot_count
        self.buffers_by_shape: dict[tuple[int, int], DecodeBuffers] = {}

    def _get_signature(self) -> Any:
        """All that a captured graph assumes about the model."""
        adapters = self.adapter_layer and tuple(get_active_adapters(self.adapter_layer))
        return adapters, [weight.data_ptr() for weight in self.source_weights]

    def update_weights(self) -> None:
        self.sequences = []
        if self.signature != self._get_signature():
            self._clone_model()
        if self.weight_copies:
            torch._foreach_copy_(list(self.weight_copies.values()), list(self.weight_copies))

    def _clone_model(self) -> None:
        self._reset_cache(0)
        self.weight_copies: dict[Tensor, Tensor] = {}  # by source

        def convert_weight(weight: Tensor) -> Tensor:
            is_quantized = hasattr(weight, "quant_state") or not weight.is_floating_point()
            if is_quantized or weight.dtype == self.dtype:
                return weight
            if weight not in self.weight_copies:
                self.weight_copies[weight] = torch.empty_like(weight, dtype=self.dtype)
            return self.weight_copies[weight]

        self.decoder = clone_module(self.model.get_decoder(), convert_weight)
        self.lm_head = clone_module(self.model.get_output_embeddings(), convert_weight)
        self.source_weights = list(self.model.parameters())
        self.signature = self._get_signature()

    def _prefill(self, sequences: Sequence[Sequence[int]], max_new_tokens: int) -> None:
        batch_size = 1 << (len(sequences) - 1).bit_length()
        cache_length = get_cache_length(max(map(len, sequences)) + max_new_tokens)
        if batch_size * cache_length > self.slot_count or len(self.buffers_by_shape) > MAX_BATCH_SHAPES:
            self._reset_cache(batch_size * cache_length)
        rows = [*sequences, *[sequences[0]] * (batch_size - len(sequences))]
        packed = pack_sequences(rows, self.model.device)
        source_indices = torch.from_numpy(pad_indices(packed.token_indices, cache_length).ravel())
        layout = PrefillLayout(packed, self.cache, self.slot_count, source_indices.to(packed.device))
        token_ids, position_ids, *_ = packed.tensors
        hidden_states = run_decoder(self.decoder, token_ids[None], position_ids[None], layout)[0]

        if (shape := (batch_size, cache_length)) not in self.buffers_by_shape:
            vocab_size = self.lm_head(hidden_states[:1]).shape[-1]
            self.buffers_by_shape[shape] = DecodeBuffers(*shape, hidden_states, vocab_size)
        self.buffers = self.buffers_by_shape[shape]
        self.buffers.hidden_states.copy_(hidden_states[[int(row[-1]) for row in packed.token_indices]])
        self.buffers.lengths.copy_(torch.tensor([[len(row)] for row in rows]))
        self.sequences = [list(sequence) for sequence in sequences]

    def _decode(self, input_ids: Tensor, token_counts: Tensor | int) -> Tensor:
        """Append `input_ids` to the cache. Those beyond a row's count are padding, and overwritten later."""
        buffers = self.buffers
        positions = buffers.lengths + buffers.positions[: input_ids.shape[1]]
        is_hidden = buffers.positions > positions[:, None, :, None]
        mask = torch.zeros_like(is_hidden, dtype=self.dtype).masked_fill_(is_hidden, -torch.inf)
        layout = DecodeLayout(self.cache, (buffers.row_offsets + positions).flatten(), mask)
        buffers.lengths += token_counts
        # Padding must stay within a table of learned position embeddings.
        return run_decoder(self.decoder, input_ids, torch.minimum(positions, buffers.lengths - 1), layout)

    def _sample_step(self) -> None:
        buffers = self.buffers
        logits = self.lm_head(buffers.hidden_states).float()
        # The Gumbel-max trick: this argmax is a sample of softmax(logits / temperature), and greedy at 0.
        noise = torch.empty_like(logits).exponential_().log_()
        largest, token_ids = logits.addcmul_(noise, buffers.temperature, value=-1).max(-1, keepdim=True)
        buffers.logit_sums += largest.masked_fill_(buffers.is_finished[:, None], 0)
        buffers.output_ids.scatter_(1, buffers.lengths, token_ids)
        buffers.is_finished |= buffers.is_stop_token[token_ids[:, 0]]
        buffers.hidden_states.copy_(self._decode(token_ids, 1)[:, 0])

    def sample(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, temperature: float, stop_ids: Collection[int]
    ) -> list[list[int]]:
        """Return each prompt's new tokens. A row continues after its stop token until all have finished."""
        self._prefill(prompts, max_tokens)
        buffers = self.buffers
        buffers.temperature.fill_(temperature)
        buffers.logit_sums.zero_()
        buffers.is_stop_token.zero_()[list(stop_ids)] = True
        buffers.is_finished.fill_(True)[: len(prompts)] = False
        for token_count in range(1, max_tokens + 1):
            self.graphs.run(buffers.shape, self._sample_step)
            if token_count % SYNC_INTERVAL == 0 and buffers.is_finished.all():
                break
        check_finite(buffers.logit_sums)
        rows = zip(buffers.output_ids.tolist(), prompts, strict=False)
        completions = [row[len(prompt) : len(prompt) + token_count] for row, prompt in rows]
        for sequence, completion in zip(self.sequences, completions, strict=True):
            sequence += completion
        return completions

    def _extend_step(self, token_count: int) -> None:
        buffers = self.buffers
        counts = buffers.chunk[:, :1]
        output = self._decode(buffers.chunk[:, 1 : 1 + token_count], counts)
        last = output.take_along_dim((counts - 1).clamp(min=0)[:, :, None], 1)[:, 0]
        buffers.hidden_states.copy_(torch.where(counts > 0, last, buffers.hidden_states))

    def extend(self, sequences: Sequence[Sequence[int]], max_new_tokens: int) -> None:
        """Bring each row of the cache up to its sequence, which must begin with the row's previous one.

        `max_new_tokens` sizes the cache. If a sequence outgrows it, all are prefilled again.
        """
        if not self.sequences or get_cache_length(max(map(len, sequences))) > self.buffers.shape[1]:
            self._prefill(sequences, max_new_tokens)
            return
        suffixes = [new[len(old) :] for new, old in zip(sequences, self.sequences, strict=True)]
        longest = max(map(len, suffixes))
        for start in range(0, longest, CHUNK_LENGTH):
            chunk = np.zeros(self.buffers.chunk.shape, dtype=np.int64)
            for row, suffix in zip(chunk, suffixes, strict=False):
                tokens = suffix[start : start + CHUNK_LENGTH]
                row[: 1 + len(tokens)] = len(tokens), *tokens
            self.buffers.chunk.copy_(torch.from_numpy(chunk))
            token_count = 1 if longest - start == 1 else CHUNK_LENGTH
            self.graphs.run((self.buffers.shape, token_count), partial(self._extend_step, token_count))
        self.sequences = [list(sequence) for sequence in sequences]
