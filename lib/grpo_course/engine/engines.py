"""The two things that every stage asks of a model: replies, and the log-probabilities of replies."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from grpo_course.engine.choices import sample_constrained
from grpo_course.engine.constraints import Constraint
from grpo_course.engine.fast.drafts import EVEN_ROWS_COMPILED, Drafter
from grpo_course.engine.fast.forward import Stack
from grpo_course.engine.fast.layer import Attention, Mlp, sublayers_of
from grpo_course.engine.fast.linear import FrozenProduct
from grpo_course.engine.fast.native.build import kernels_for
from grpo_course.engine.fast.operations import Operations
from grpo_course.engine.fast.sampling import sample
from grpo_course.engine.fast.tree import Tree
from grpo_course.engine.heap import HEAP
from grpo_course.engine.logprobs import compute_statistics, pad_by_reply

Tokens = Sequence[Sequence[int]]
SAMPLE_ROWS = 64  # replies sampled together
HEAD_ROWS = 96  # of logits at a time in sampling: a larger table costs fresh memory on every pass
KEPT_NODES = 2048  # a tree larger than this is forgotten before the next batch is sampled
MOST_KNOWN_REPLIES = 20_000
MOST_KEPT_NODES = 8192  # how far it may grow within a large batch that a gradient pass will read again


class StockEngine:
    """Plain transformers: every sequence is computed in full."""

    description = "stock"
    precision = "fp32"
    compiled = False  # whether it runs on the kernels of `fast.native`
    logprob_difference: float | None = None  # between the sampler and the model, at the latest comparison

    def __init__(self, model: Any) -> None:
        self.model = model
        self.drafter = Drafter()

    @property
    def computation(self) -> str:
        """All that decides how results are rounded, in words."""
        kernels = ", compiled kernels" if self.compiled else ""
        return self.description + kernels + (", in bf16" if self.precision == "bf16" else "")

    def forget(self) -> None:
        """Drop whatever is cached, so that what follows rounds exactly as it would in a new process."""

    def keep_only(self, prompts: Tokens) -> None:
        """Drop whatever is cached and is no part of these, unless a gradient pass may need it."""

    def spend_memory(self) -> None:
        """From now on, trade memory for speed. Training does, as its activations need far more anyway."""

    @contextmanager
    def one_batch(self) -> Iterator[None]:
        """All that is sampled in here is for one gradient pass, so it is worth keeping until then."""
        yield

    def known_replies(self) -> dict[Any, list[int]]:
        """Greedy replies that the present weights have given."""
        return {}

    @torch.no_grad()
    def generate(
        self,
        prompts: Tokens,
        max_tokens: int,
        temperature: float,
        stop: Collection[int],
        for_gradient: bool = False,
        constraints: Sequence[Constraint | None] | None = None,
    ) -> list[list[int]]:
        """One reply per prompt, with its stop token if it reached one. Temperature 0 is greedy.

        `for_gradient` says that a gradient pass over these replies will follow. Under a constraint, only the
        tokens that the model chooses count towards `max_tokens`.
        """
        HEAP.trim_if_due()
        asked = list(zip(map(tuple, prompts), constraints or [None] * len(prompts), strict=True))
        if temperature or for_gradient:
            return self._generate_all(asked, max_tokens, temperature, stop, for_gradient)
        known = self.known_replies()
        limits = (max_tokens, frozenset(stop))
        # Sorted, so that prompts that begin alike fall in one batch.
        new = sorted(
            dict.fromkeys(one for one in asked if (one, limits) not in known), key=lambda one: one[0]
        )
        self.keep_only([prompt for prompt, _ in new])
        replies = self._generate_all(new, max_tokens, 0, stop, False)
        known.update({(one, limits): reply for one, reply in zip(new, replies, strict=True)})
        return [list(known[one, limits]) for one in asked]

    def _generate_all(
        self,
        asked: Sequence[tuple[Sequence[int], Constraint | None]],
        max_tokens: int,
        temperature: float,
        stop: Collection[int],
        for_gradient: bool,
    ) -> list[list[int]]:
        replies: dict[int, list[int]] = {}
        held = {row: constraint for row, (_, constraint) in enumerate(asked) if constraint}
        free = [row for row in range(len(asked)) if row not in held]
        size = self.get_batch_size([prompt for prompt, _ in asked], max_tokens, temperature) if asked else 1
        with self.one_batch() if for_gradient and len(asked) > SAMPLE_ROWS else nullcontext():
            for rows in _parts(free, size):
                prompts = [asked[row][0] for row in rows]
                replies.update(
                    zip(
                        rows,
                        self._generate(prompts, max_tokens, temperature, stop, for_gradient),
                        strict=True,
                    )
                )
            for rows in _parts(list(held), size):
                self.begin_sampling()
                prompts = [asked[row][0] for row in rows]
                constraints = [held[row] for row in rows]
                sampled = sample_constrained(
                    self, prompts, constraints, max_tokens, temperature, for_gradient
                )
                replies.update(zip(rows, sampled, strict=True))
        return [replies[row] for row in range(len(asked))]

    def get_batch_size(self, prompts: Tokens, max_tokens: int, temperature: float) -> int:
        """The number of these prompts to sample together."""
        return SAMPLE_ROWS

    def begin_sampling(self) -> None:
        """Call before `next_logits` with `sampling`, and again if the weights change."""

    def extend_rows(self, sequences: Tokens, max_new_tokens: int) -> None:
        """Call with each row's tokens so far, before `next_logits` with `sampling` reads some of them."""

    def next_logits(
        self,
        sequences: Tokens,
        columns: np.ndarray | None,
        sampling: bool = False,
        for_gradient: bool = False,
    ) -> Tensor:
        """The logits that follow each sequence, (sequences, columns): of some tokens, or with None of all."""
        # In sorted order, a sequence that begins any other begins the next one, and is read from that.
        order = sorted(range(len(sequences)), key=lambda row: tuple(sequences[row]), reverse=True)
        hosts = list[Sequence[int]]()
        reads = list[list[int]]()
        for row in order:
            if not hosts or tuple(hosts[-1][: len(sequences[row])]) != tuple(sequences[row]):
                hosts.append(sequences[row])
                reads.append([])
            reads[-1].append(row)
        firsts = [len(sequences[rows[-1]]) for rows in reads]
        prompts = [host[:first] for host, first in zip(hosts, firsts, strict=True)]
        replies = [[*host[first:], 0] for host, first in zip(hosts, firsts, strict=True)]
        places = [0] * len(sequences)
        start = 0
        for rows, first, reply in zip(reads, firsts, replies, strict=True):
            for row in rows:
                places[row] = start + len(sequences[row]) - first
            start += len(reply)
        logits = self._logits(prompts, replies)[0][places]
        return logits if columns is None else logits[:, columns.tolist()]

    def _generate(
        self, prompts: Tokens, max_tokens: int, temperature: float, stop: Collection[int], for_gradient: bool
    ) -> list[list[int]]:
        ids, mask = self._pad(prompts, "left")
        # A model's own defaults (top-k, a repetition penalty) would change the distribution being trained.
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0, "min_p": 0.0} if temperature else {}
        config = GenerationConfig(
            max_new_tokens=max_tokens,
            do_sample=bool(temperature),
            repetition_penalty=1.0,
            eos_token_id=list(stop),
            pad_token_id=min(stop),
            **sampling,
        )
        rows = self.model.generate(input_ids=ids, attention_mask=mask, generation_config=config)
        return self.truncate_after_stop(rows[:, ids.shape[1] :].tolist(), stop)

    @staticmethod
    def truncate_after_stop(replies: list[list[int]], stop: Collection[int]) -> list[list[int]]:
        return [r[: next((i + 1 for i, token in enumerate(r) if token in stop), len(r))] for r in replies]

    def logprobs(self, prompts: Tokens, replies: Tokens, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each reply token's log-probability, and the entropy there: a row per reply, padded with zeros."""
        logps, entropies = pad_by_reply(self.compute_token_statistics(prompts, replies, temperature), replies)
        return logps, entropies.detach()

    def compute_token_statistics(
        self, prompts: Tokens, replies: Tokens, temperature: float, candidate_count: int = 0
    ) -> Tensor:
        """`compute_statistics` for all reply tokens, concatenated."""
        HEAP.trim_if_due()
        logits, rows = self._logits(prompts, replies)
        tokens = [token for reply in replies for token in reply]
        cells = torch.tensor([rows, tokens], dtype=torch.long, device=logits.device)
        candidate_counts = [candidate_count] * len(logits) if candidate_count else None
        return compute_statistics(logits, temperature, cells[0], cells[1], candidate_counts)

    def _logits(self, prompts: Tokens, replies: Tokens) -> tuple[Tensor, list[int]]:
        """Rows of logits, and for each reply token in order, the row that predicts it."""
        # Padding goes on the right, where no real token looks: Unsloth and recurrent layers may ignore masks.
        ids, mask = self._pad([[*p, *r] for p, r in zip(prompts, replies, strict=True)], "right")
        first = min(map(len, prompts)) - 1
        model = self.model
        with torch.autocast(model.device.type, model.dtype) if model.dtype.itemsize < 4 else nullcontext():
            output = model(
                input_ids=ids, attention_mask=mask, logits_to_keep=ids.shape[1] - first, use_cache=False
            )
        wanted = torch.zeros_like(mask, dtype=torch.bool)
        for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            wanted[row, len(prompt) - 1 : len(prompt) - 1 + len(reply)] = True
        logits = output.logits[:, first - ids.shape[1] :][wanted[:, first:]]
        return logits.float(), list(range(len(logits)))

    def _pad(self, rows: Tokens, side: str) -> tuple[Tensor, Tensor]:
        tensors = [torch.tensor(row, dtype=torch.long, device=self.model.device) for row in rows]
        ids = pad_sequence(tensors, True, padding_side=side)
        return ids, pad_sequence([torch.ones_like(t) for t in tensors], True, padding_side=side)


class TreeEngine(StockEngine):
    """The same results, with each distinct token computed once."""

    description = "shared prefixes"

    def __init__(self, model: Any, precision: str = "fp32") -> None:
        super().__init__(model)
        self.decoder = model.get_decoder()
        self.head = model.get_output_embeddings()
        self.precision = precision
        self.operations = Operations(model, precision, kernels_for(model, precision))
        self.compiled = self.operations.kernels is not None
        if self.compiled:
            self.drafter = Drafter(EVEN_ROWS_COMPILED)
        self.lora = next((module for module in self.decoder.modules() if hasattr(module, "lora_A")), None)
        adapted = [any(hasattr(m, "lora_A") for m in layer.modules()) for layer in self.decoder.layers]
        self.first_adapted = adapted.index(True) if any(adapted) else 0
        lower = sublayers_of(self.decoder.layers[: self.first_adapted], self.operations)
        self.trunk = Stack(self.operations, lower, []) if lower else None
        self.stacks: dict[tuple[str, ...], Stack] = {}  # one per adapter: the policy, and its KL reference
        self.room = self.kept_nodes = KEPT_NODES  # the limit for sampling, and the last one that it used

    def forget(self) -> None:
        for stack in filter(None, [self.trunk, *self.stacks.values()]):
            stack.forget()
            stack.known_replies.clear()

    def get_batch_size(self, prompts: Tokens, max_tokens: int, temperature: float) -> int:
        """Sampled rows come in groups, and the tree computes what a group shares once."""
        return SAMPLE_ROWS * (2 if temperature else 1)

    def keep_only(self, prompts: Tokens) -> None:
        top = self.stack(self.room)
        if prompts and not top.pieces:
            for stack in filter(None, [self.trunk, top]):
                stack.keep(node for prompt in prompts for node in stack.tree.find(prompt))

    def spend_memory(self) -> None:
        self.stack()
        if type(self.head) is torch.nn.Linear:
            self.operations.frozen([self.head])
        for frozen in self.operations.shared.values():
            frozen.may_copy = True

    def stack(self, most_nodes: int = KEPT_NODES) -> Stack:
        """The upper layers under whichever adapter is active, brought up to date."""
        active = () if self.lora is None or self.lora.disable_adapters else tuple(self.lora.active_adapters)
        if active not in self.stacks:
            named = self.decoder.named_parameters()
            adapter = [weight for name, weight in named if "lora_" in name and {*active} & {*name.split(".")}]
            *upper, top = self.decoder.layers[self.first_adapted :]
            sublayers = [*sublayers_of(upper, self.operations), Attention(top, self.operations)]
            self.stacks[active] = Stack(
                self.operations, sublayers, adapter, self.trunk, Mlp(top, self.operations)
            )
        self.stacks[active].sync(most_nodes)
        if self.trunk:
            self.trunk.sync(most_nodes)
        return self.stacks[active]

    @contextmanager
    def one_batch(self) -> Iterator[None]:
        self.stack(self.room)  # drop earlier batches now, so that this one's parts can all stay
        before = self.room
        self.room = MOST_KEPT_NODES
        try:
            yield
        finally:
            self.room = before

    def _generate(
        self, prompts: Tokens, max_tokens: int, temperature: float, stop: Collection[int], for_gradient: bool
    ) -> list[list[int]]:
        self.begin_sampling()
        stack = self.sampler
        uniforms = (
            torch.rand(len(prompts), max_tokens) if temperature else torch.zeros(len(prompts), max_tokens)
        )
        return sample(
            stack.tree,
            lambda nodes: map(self._head, stack.hidden(nodes, for_gradient).split(HEAD_ROWS)),
            self.drafter,
            prompts,
            uniforms,
            temperature,
            stop,
        )

    def _logits(self, prompts: Tokens, replies: Tokens) -> tuple[Tensor, list[int]]:
        stack, tree = self._reader()
        rows: dict[int, int] = {}  # node -> its row of logits
        wanted = []
        for prompt, reply in zip(prompts, replies, strict=True):
            path = tree.add([*prompt, *reply[:-1]])  # a reply's last token predicts nothing that we need
            wanted += [rows.setdefault(node, len(rows)) for node in path[len(prompt) - 1 :][: len(reply)]]
        return self._head(self._hidden(stack, tree, list(rows))), wanted

    def known_replies(self) -> dict[Any, list[int]]:
        known = self.stack(self.room).known_replies
        if len(known) > MOST_KNOWN_REPLIES:
            known.clear()
        return known

    def begin_sampling(self) -> None:
        self.kept_nodes = self.room
        self.sampler = self.stack(self.room)

    def next_logits(
        self,
        sequences: Tokens,
        columns: np.ndarray | None,
        sampling: bool = False,
        for_gradient: bool = False,
    ) -> Tensor:
        stack, tree = (self.sampler, self.sampler.tree) if sampling else self._reader()
        nodes = [tree.add(sequence)[-1] for sequence in sequences]
        return self._head(self._hidden(stack, tree, nodes, for_gradient), columns)

    def _reader(self) -> tuple[Stack, Tree]:
        """A gradient pass gets a tree of its own, which holds nothing that it doesn't need."""
        stack = self.stack(self.kept_nodes + KEPT_NODES)  # the margin keeps what sampling has just computed
        return stack, Tree() if torch.is_grad_enabled() else stack.tree

    def _hidden(self, stack: Stack, tree: Tree, nodes: list[int], for_gradient: bool = False) -> Tensor:
        return (
            stack.hidden(nodes, for_gradient) if tree is stack.tree else stack.hidden_with_grad(tree, nodes)
        )

    def _head(self, hidden: Tensor, columns: np.ndarray | None = None) -> Tensor:
        hidden = self.decoder.norm(hidden)
        rows = slice(None) if columns is None else columns.tolist()
        if type(self.head) is not torch.nn.Linear:
            return self.head(hidden.to(self.model.dtype))[:, rows].float()
        if columns is None and self.head.weight.dtype == torch.float32:
            return FrozenProduct.apply(hidden, self.operations.frozen([self.head]))
        weight = self.head.weight[rows]
        bias = None if self.head.bias is None else self.head.bias[rows]
        return torch.nn.functional.linear(hidden.to(weight.dtype), weight, bias).float()


def _parts(rows: list[int], size: int) -> list[list[int]]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]
