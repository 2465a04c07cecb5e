"""The engine for a GPU: CUDA graphs for sampling, and packed batches for log-probabilities."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo_course.engine.engines import StockEngine, Tokens
from grpo_course.engine.gpu.modules import clone_module, run_decoder
from grpo_course.engine.gpu.packing import PackedBatch, pack_sequences
from grpo_course.engine.gpu.sampler import GraphSampler, get_cache_length
from grpo_course.engine.logprobs import compute_statistics
from grpo_course.engine.memory import get_free_bytes

LOGITS_PER_CHUNK = 2**25
MAX_BATCH_SIZE = 256
MEMORY_FRACTION = 0.6  # of the free memory that an estimate may take, since estimates are rough
CHECK_INTERVAL = 16  # batches between two comparisons of the sampler with the model's own forward pass
# The expected absolute difference of a sampled token's log-probability that rounding may cause.
MAX_LOGPROB_DIFFERENCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.5}


class GraphEngine(StockEngine):
    """Serves any transformers decoder with plain causal attention, under any adapter or none."""

    description = "shared prefixes, CUDA graphs"

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        super().__init__(model)
        self.precision = precision
        half_dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16}
        embedding_dtype = model.get_input_embeddings().weight.dtype
        self.dtype = half_dtypes.get(precision, embedding_dtype)
        self.uses_autocast = self.dtype != embedding_dtype
        self.device = model.device
        self.config = model.config.get_text_config()
        self.decoder = clone_module(model.get_decoder())
        self.lm_head = model.get_output_embeddings()
        self.sampler: GraphSampler | None = GraphSampler(model, self.dtype)
        self.batch_count = self.checked_capture_count = 0

    def find_incompatibility(self) -> str | None:
        """Compare a small packed batch with the model's own forward pass, and describe any difference."""
        token_ids = np.random.default_rng(0).integers(self.config.vocab_size // 2, size=24).tolist()
        sequences = [token_ids[:12], token_ids[:6] + token_ids[12:18], token_ids[18:]]
        with torch.no_grad(), self._evaluation_mode():
            difference = self._compare_with_model(sequences, self.next_logits(sequences, None))
        if difference > MAX_LOGPROB_DIFFERENCE[self.dtype]:
            return f"a packed batch changes its log-probabilities by {difference:.2g}"
        return None

    # Sampling

    def get_batch_size(self, prompts: Tokens, max_tokens: int, temperature: float) -> int:
        config = self.config
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        slot_bytes = 2 * config.num_hidden_layers * heads * head_dim * self.dtype.itemsize
        longest = max(map(len, prompts))
        prefill_tokens = longest * len(set(map(tuple, prompts))) / len(prompts)
        row_bytes = (
            slot_bytes * get_cache_length(longest + max_tokens)
            + self._estimate_layer_bytes(prefill_tokens, prefill_tokens)
            + 12 * config.vocab_size
        )
        cache_bytes = slot_bytes * self.sampler.slot_count if self.sampler else 0
        # The cache stays allocated, so it takes only half of what the gradient pass could use.
        row_count = MEMORY_FRACTION / 2 * (get_free_bytes(self.device.type) + cache_bytes) / row_bytes
        return min(MAX_BATCH_SIZE, 1 << max(0, int(row_count).bit_length() - 1))

    def begin_sampling(self) -> None:
        if self.sampler:
            self.sampler.update_weights()
        self.batch_count += 1
        self.is_check_due = self.batch_count <= 2 or self.batch_count % CHECK_INTERVAL == 0

    def _generate(
        self, prompts: Tokens, max_tokens: int, temperature: float, stop: Collection[int], for_gradient: bool
    ) -> list[list[int]]:
        self.begin_sampling()
        if self.sampler:
            with torch.autocast(self.device.type, enabled=False):
                completions = self.sampler.sample(prompts, max_tokens, temperature, stop)
            if self._check_sampler(self.sampler):
                return self.truncate_after_stop(completions, stop)
        with self._evaluation_mode(), self._autocast():
            return super()._generate(prompts, max_tokens, temperature, stop, for_gradient)

    def extend_rows(self, sequences: Tokens, max_new_tokens: int) -> None:
        if self.sampler:
            with torch.autocast(self.device.type, enabled=False):
                self.sampler.extend(sequences, max_new_tokens)
            self._check_sampler(self.sampler)

    def _check_sampler(self, sampler: GraphSampler) -> bool:
        """Compare the first and last rows with the model's own forward pass. Drop a sampler that differs."""
        if not (self.is_check_due or self.checked_capture_count != sampler.graphs.capture_count):
            return True
        self.is_check_due, self.checked_capture_count = False, sampler.graphs.capture_count
        rows = sorted({0, len(sampler.sequences) - 1})
        logits = sampler.lm_head(sampler.buffers.hidden_states[rows])
        with self._evaluation_mode():
            difference = self._compare_with_model([sampler.sequences[row] for row in rows], logits)
        self.logprob_difference = difference
        if difference > (limit := MAX_LOGPROB_DIFFERENCE[self.dtype]):
            self.sampler = None
            self.description = "shared prefixes"
            warnings.warn(
                f"The sampler's log-probabilities differ from the model's by {difference:.2g}, and the limit "
                f"is {limit}. Sampling continues without it, which is several times slower.",
                stacklevel=2,
            )
        return self.sampler is not None

    def _compare_with_model(self, sequences: Tokens, logits: Tensor) -> float:
        """The expected absolute error of the next token's log-probability, averaged over `sequences`."""
        with self._autocast():
            expected = torch.cat([StockEngine(self.model).next_logits([row], None) for row in sequences])
        expected, actual = expected.log_softmax(-1), logits.float().log_softmax(-1)
        return (expected.exp() * (actual - expected).abs()).sum(-1).mean().item()

    @contextmanager
    def _evaluation_mode(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(was_training)

    def _autocast(self) -> AbstractContextManager[Any]:
        """Off for half-precision weights, where it would only move the norms to fp32."""
        dtype = self.dtype if self.uses_autocast else None
        return torch.autocast(self.device.type, dtype, enabled=self.uses_autocast)

    # Log-probabilities

    def next_logits(
        self,
        sequences: Tokens,
        columns: np.ndarray | None,
        sampling: bool = False,
        for_gradient: bool = False,
    ) -> Tensor:
        if sampling and self.sampler:
            row_by_sequence = {tuple(sequence): row for row, sequence in enumerate(self.sampler.sequences)}
            rows = [row_by_sequence[tuple(sequence)] for sequence in sequences]
            hidden_states = self.sampler.buffers.hidden_states[rows]
        else:
            hidden_states, indices = self._compute_hidden_states(sequences, [1] * len(sequences))
            hidden_states = hidden_states[torch.from_numpy(indices).to(self.device)]
        if columns is None or type(self.lm_head) is not torch.nn.Linear:
            logits = self._compute_logits(hidden_states)
            return logits if columns is None else logits[:, columns.tolist()]
        # A few columns cost nothing in fp32, and fp16 would round a logit near 20 by up to 0.008.
        token_ids = torch.from_numpy(columns).to(self.device)
        with torch.autocast(self.device.type, enabled=False):
            logits = hidden_states.float() @ self.lm_head.weight[token_ids].float().T
        return logits if self.lm_head.bias is None else logits + self.lm_head.bias[token_ids]

    def compute_token_statistics(
        self, prompts: Tokens, replies: Tokens, temperature: float, candidate_count: int = 0
    ) -> Tensor:
        """Logits would be the largest tensor of a step, so the backward pass recomputes each chunk."""
        sequences = [[*prompt, *reply[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
        hidden_states, indices = self._compute_hidden_states(sequences, [len(reply) for reply in replies])
        chunk_size = max(1, LOGITS_PER_CHUNK // self.config.vocab_size)
        order = indices.argsort(kind="stable")
        token_ids = np.array([token for reply in replies for token in reply], dtype=np.int64)
        cells = torch.from_numpy(np.stack([indices[order] % chunk_size, token_ids[order]])).to(self.device)

        def compute_chunk(hidden_states: Tensor, cells: Tensor) -> Tensor:
            candidate_counts = [candidate_count] * len(hidden_states) if candidate_count else None
            logits = self._compute_logits(hidden_states)
            return compute_statistics(logits, temperature, cells[0], cells[1], candidate_counts)

        cell_counts = np.bincount(indices // chunk_size, minlength=1).tolist()
        chunks = zip(hidden_states.split(chunk_size), cells.split(cell_counts, 1), strict=True)
        statistics = [checkpoint(compute_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat(statistics, 1)[:, torch.from_numpy(order.argsort()).to(self.device)]

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        with self._autocast():
            return self.lm_head(hidden_states).float()

    def _compute_hidden_states(self, sequences: Tokens, counts: Sequence[int]) -> tuple[Tensor, np.ndarray]:
        """The distinct hidden states of each sequence's last `count` tokens, and each such token's index."""
        batches = self._split_into_micro_batches(
            sequences, MEMORY_FRACTION * get_free_bytes(self.device.type)
        )
        remaining_counts = iter(counts)
        outputs, indices = list[Tensor](), list[np.ndarray]()
        for batch in batches:
            needed = [row[len(row) - next(remaining_counts) :] for row in batch.token_indices]
            packed_indices, inverse = np.unique(np.concatenate(needed), return_inverse=True)
            indices.append(inverse + sum(map(len, outputs)))
            forward = partial(self._run_decoder, batch, torch.from_numpy(packed_indices).to(self.device))
            # Checkpointing a whole micro-batch keeps only one's activations in memory at a time.
            outputs.append(checkpoint(forward, use_reentrant=False) if len(batches) > 1 else forward())
        return torch.cat(outputs), np.concatenate(indices)

    def _run_decoder(self, batch: PackedBatch, output_indices: Tensor) -> Tensor:
        token_ids, position_ids, *_ = batch.tensors
        with self._autocast():
            hidden_states = run_decoder(self.decoder, token_ids[None], position_ids[None], batch)
        return hidden_states.squeeze(0).index_select(0, output_indices)

    def _split_into_micro_batches(self, sequences: Tokens, max_bytes: float) -> list[PackedBatch]:
        """Keep all activations if they fit in `max_bytes`, or else checkpoint layers, or else split too."""
        batch = pack_sequences(sequences, self.device)
        token_count, layer_count = len(batch.token_ids), self.config.num_hidden_layers
        required_bytes = layer_bytes = self._estimate_layer_bytes(token_count, batch.row_indices.size)
        if torch.is_grad_enabled():
            # 4-bit weights are chosen to save memory, so they always get checkpointing.
            is_quantized = getattr(self.model, "is_loaded_in_4bit", False)
            batch.use_checkpointing = is_quantized or layer_count * layer_bytes > max_bytes
            input_bytes = token_count * self.config.hidden_size * self.model.dtype.itemsize
            required_bytes = 2 * layer_bytes + layer_count * input_bytes
        if required_bytes <= max_bytes or len(batch.row_indices) == 1:
            return [batch]
        middle = len(sequences) // 2
        halves = sequences[:middle], sequences[middle:]
        return [part for half in halves for part in self._split_into_micro_batches(half, max_bytes)]

    def _estimate_layer_bytes(self, token_count: float, padded_token_count: float) -> float:
        """The activations that one layer saves for its backward pass."""
        hidden_size = self.config.hidden_size
        intermediate_size = getattr(self.config, "intermediate_size", None) or 4 * hidden_size
        dense = token_count * (8 * hidden_size + 4 * intermediate_size)
        return (dense + padded_token_count * 4 * hidden_size) * self.model.dtype.itemsize
