"""Run a model's layers over a prefix tree, and remember what has been computed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_course.engine.fast.attention import Rows
from grpo_course.engine.fast.layer import Activations, Mlp, Sublayer
from grpo_course.engine.fast.linear import Gradients
from grpo_course.engine.fast.operations import Operations
from grpo_course.engine.fast.tree import Tree

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
PASS_NODES = 1024  # the most nodes in one pass without gradients
KEPT_BYTES = 2**31  # the most memory spent on keeping layer outputs for the gradient pass


def find_attention_incompatibility(config: Any) -> str | None:
    """Why a token's output may depend on more than its prefix, through full causal attention."""
    layer_types = set(getattr(config, "layer_types", None) or [])
    if layer_types - {"full_attention"} or (not layer_types and getattr(config, "sliding_window", None)):
        return "it has sliding-window or recurrent layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of the batch"
    return None


def unsupported(model: Any) -> str | None:
    """Why the tree would not give this model's exact results; None if it would."""
    config = model.config
    if reason := find_attention_incompatibility(config):
        return reason
    if config.model_type not in FAMILIES:
        return f"its architecture, {config.model_type}, is not one of {', '.join(FAMILIES)}"
    if config.hidden_act != "silu":
        return f"its activation, {config.hidden_act}, is not silu"
    if config.attention_dropout or any(type(m) is torch.nn.Dropout and m.p for m in model.modules()):
        return "it uses dropout, which differs between copies of a token"
    if any(adapter.peft_type != "LORA" for adapter in getattr(model, "peft_config", {}).values()):
        return "its adapter is not LoRA"
    if any(p.requires_grad and not ("lora_" in n and ".layers." in n) for n, p in model.named_parameters()):
        return "it trains weights outside a LoRA adapter on its layers"
    if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        return "gradient checkpointing is on"
    return None


@dataclass(frozen=True)
class _Piece:
    """The activations of one pass, over the nodes from `start` to `stop`."""

    start: int
    stop: int
    sublayers: list[Activations]


class Stack:
    """Consecutive layers of a model, with a tree of the tokens that they have already seen.

    The layers under the lowest adapter are a stack of their own. They never change, so the policy,
    its KL reference and the gradient pass all read from that one.

    No other token looks at what the model's `last` sublayer gives, so it runs only where logits are wanted.
    """

    def __init__(
        self,
        operations: Operations,
        sublayers: list[Sublayer],
        adapter: Sequence[Tensor],
        below: "Stack | None" = None,
        last: Mlp | None = None,
    ) -> None:
        self.operations = operations
        self.decoder = decoder = operations.decoder
        self.sublayers = sublayers
        self.last = last
        self.adapter = adapter
        self.below = below
        self.rows = Rows()  # keys, values and outputs
        self.weights: list[Tensor] | None = None  # the adapter as it was when the tree was computed
        width = 2 * decoder.config.hidden_size + decoder.config.intermediate_size  # of a sublayer, on average
        self.most_kept = KEPT_BYTES // (4 * width * len(sublayers))
        self.nodes_computed = self.nodes_differentiated = 0
        self.known_replies: dict[Any, list[int]] = {}
        self.forget()

    def forget(self) -> None:
        self.tree = Tree()
        self.done = 0
        self.pieces = list[_Piece]()

    @property
    def kept_until(self) -> int:
        return self.pieces[-1].stop if self.pieces else 0

    def sync(self, most_nodes: int) -> None:
        """Call before each batch. Forget the tree if the adapter has changed. Cut a large one back."""
        if self.weights is None or not all(map(torch.equal, self.adapter, self.weights)):
            self.weights = [weight.detach().clone() for weight in self.adapter]
            for sublayer in filter(None, [*self.sublayers, self.last]):
                for projection in sublayer.projections:
                    projection.refresh()
            self.known_replies.clear()
            self.forget()
        elif len(self.tree) > most_nodes:
            # The first nodes hold the system prompt. A gradient pass can't use them without their pieces.
            self.keep(range(0 if self.pieces else most_nodes // 8))

    def keep(self, nodes: Iterable[int]) -> None:
        """Forget all other nodes. Each of these must come with its ancestors."""
        kept = sorted(node for node in set(nodes) if node < self.done)
        tree = self.tree
        self.forget()
        self.tree.merge(tree, kept)
        self.done = len(kept)
        for buffer in self.rows.buffers.values():
            buffer[: len(kept)] = buffer[kept]

    @torch.no_grad()
    def hidden(self, nodes: Sequence[int], for_gradient: bool = False) -> Tensor:
        """This stack's output at nodes of `self.tree`. Only nodes that are new are computed.

        With `for_gradient`, what `hidden_with_grad` will need is kept too.
        """
        while self.done < len(self.tree):
            stop = min(len(self.tree), self.done + PASS_NODES)
            keeping = for_gradient and self.kept_until == self.done and stop <= self.most_kept
            x, piece = self._run(self.tree, self.done, stop, self.rows, keeping)
            self.rows.write("hidden", self.done, x)
            self.pieces += [piece] if keeping else []
            self.done = stop
        output = self.rows.buffers["hidden"][list(nodes)]
        return self.last.forward(output)[0] if self.last else output

    def hidden_with_grad(self, tree: Tree, nodes: Sequence[int]) -> Tensor:
        """This stack's output at nodes of another tree, ready for a backward pass.

        Sampling has just run these very tokens through these very weights. If it kept the activations, there
        is no forward pass to do: the backward pass reads what it needs from there.
        """
        found = self.tree.merge(tree, range(len(tree))) if self.pieces else []
        if found and max(found) < self.kept_until:
            rows = found
            pieces = self.pieces
            output = self.rows.buffers["hidden"][[found[node] for node in nodes]]
        else:
            with torch.no_grad():
                x, piece = self._run(tree, 0, len(tree), None, True)
            rows = list(range(len(tree)))
            pieces = [piece]
            output = x[list(nodes)]
        assert self.last, "Only the top stack has a gradient."
        last = self.last
        with torch.no_grad():
            output, kept = last.forward(output)
        self.nodes_differentiated += len(tree)
        weights = [weight for weight in self.adapter if weight.requires_grad]

        def backward(d_output: Tensor) -> Gradients:
            every = self.operations.over(tree, 0, len(tree), None)
            gradients = Gradients()
            dy = d_output.new_zeros(len(tree), d_output.shape[1])
            d_output = last.backward(d_output.contiguous(), kept, gradients)
            dy.index_add_(0, torch.tensor(list(nodes), device=dy.device), d_output)
            read = _reader(pieces, rows, dy.device)
            for number, sublayer in reversed(list(enumerate(self.sublayers))):
                dy = sublayer.backward(dy, read(number), gradients, every)
            return gradients

        return _Known.apply(output, backward, *weights)

    def _run(
        self, tree: Tree, start: int, stop: int, cache: Rows | None, for_gradient: bool
    ) -> tuple[Tensor, _Piece]:
        if self.below:
            x = self.below.hidden(self.below.tree.merge(tree, range(start, stop)))
        else:
            tokens = torch.tensor(tree.tokens[start:stop], device=self.decoder.device)
            x = self.decoder.embed_tokens(tokens).float()
        nodes = self.operations.over(tree, start, stop, cache)
        piece = _Piece(start, stop, [])
        for sublayer in self.sublayers:
            x, kept = sublayer.forward(x, nodes)
            piece.sublayers.extend([kept] if for_gradient else [])
        self.nodes_computed += stop - start
        return x, piece


def _reader(pieces: Sequence[_Piece], rows: list[int], device: torch.device) -> Callable[[int], Activations]:
    """A function from a sublayer's number to its activations at some nodes.

    Sampling kept them a token of every reply at a time. They are read a reply at a time, so that a block of
    attention sees few keys.
    """
    used = [piece for piece in pieces if any(piece.start <= row < piece.stop for row in rows)]
    kept = [node for piece in used for node in range(piece.start, piece.stop)]
    places = {node: place for place, node in enumerate(kept)}
    order = None if rows == kept else torch.tensor([places[row] for row in rows], device=device)

    def read(sublayer: int) -> Activations:
        parts = zip(*(piece.sublayers[sublayer] for piece in used), strict=True)
        whole = (part[0] if len(part) == 1 else torch.cat(part) for part in parts)
        return tuple(whole if order is None else (t.index_select(0, order) for t in whole))

    return read


class _Known(torch.autograd.Function):
    """An output that is known already, in the autograd graph, with a function that gives its gradients."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, backward: Callable[[Tensor], Gradients], *weights: Tensor
    ) -> Tensor:
        ctx.run = backward
        ctx.weights = weights
        ctx.save_for_backward(*weights)  # autograd then refuses if one changes before the backward pass
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        assert len(ctx.saved_tensors) == len(ctx.weights)
        found = ctx.run(grads[0])
        return None, None, *map(found.get, ctx.weights)
