"""The one file that uses private names of TRL, transformers and Unsloth.

Their versions are pinned for its sake, and tests/engine/test_bridge.py names any that has moved. There are
three trainers. `SharedPrefixTrainer` is TRL's, made faster. The other two let the course give it whole
batches, or only prompts, where it would read a dataset.
"""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import trl
from datasets import Dataset
from packaging.version import Version
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import utils as trl_utils
from trl.trainer.utils import split_tensor_dict, use_adapter

from grpo_course.engine.constraints import Constraint
from grpo_course.engine.engines import StockEngine, TreeEngine
from grpo_course.engine.selection import is_gpu_model, make_engine
from grpo_course.engine.weights import copy_weights, set_weights, trainable

HIDDEN_STATES = "UNSLOTH_RETURN_HIDDEN_STATES"  # while it is 1, Unsloth's models give those for logits
# For fp16. GRPO's loss is a mean over few tokens, so torch's 2**16 overflows, and the first updates are lost.
FIRST_LOSS_SCALE = 2.0**10
# `_generate_single_turn` returns completions and log-probabilities, and from TRL 1.17 a sampling mask too.
GENERATION_OUTPUT_COUNT = 3 if Version(trl.__version__) >= Version("1.17") else 2


class SharedPrefixTrainer(GRPOTrainer):
    """A drop-in GRPOTrainer that computes what a group shares only once. The loss is TRL's own.

    It is the stock one if `engine` is not a tree, or if the settings need that.
    """

    def __init__(self, *args: Any, engine: StockEngine | None = None, **kwargs: Any) -> None:
        model = args[0] if args else kwargs["model"]
        before = {} if isinstance(model, str) else {id(w): w.data for w in trainable(model).values()}
        super().__init__(*args, **kwargs)
        if getattr(self.model, "is_loaded_in_4bit", False):
            for weight in trainable(self.model).values():  # TRL has made them bf16, which a T4 can't train
                weight.data = before[id(weight)] if id(weight) in before else weight.data.float()
        precision = "fp16" if self.args.fp16 else "bf16" if self.args.bf16 else "fp32"
        self.engine = engine or make_engine(
            self.model, precision=precision if is_gpu_model(self.model) else "fp32"
        )
        if updates := WATCHED.get():
            updates.clear()  # of a first step that failed
        if self.fast and (reason := self._unsupported()):
            warnings.warn(f"Training takes the slower stock path, because {reason}.", stacklevel=2)
            self.engine = StockEngine(self.model)
        self.engine.spend_memory()

    @property
    def fast(self) -> bool:
        return type(self.engine) is not StockEngine

    @property
    def bypasses_wrapper(self) -> bool:
        """Whether the gradient pass goes round the wrapper that would average the processes' gradients."""
        return self.fast

    def _unsupported(self) -> str | None:
        args = self.args
        if self.accelerator.distributed_type not in ("NO", "MULTI_CPU", "MULTI_GPU") or args.n_gpu > 1:
            return "the model or its batch is split over several devices"
        if (
            args.top_k
            or args.top_p != 1
            or args.min_p
            or args.repetition_penalty != 1
            or args.generation_kwargs
        ):
            return "sampling is set by more than a temperature"
        if self.use_vllm or self._entropy_bonus_enabled or args.cast_lm_head_to_fp32:
            return "it uses vLLM, an entropy bonus or cast_lm_head_to_fp32"
        if self.aux_loss_enabled:
            return "its loss has a term for a mixture-of-experts router"
        if isinstance(self.engine, TreeEngine):
            if args.gradient_checkpointing:
                return "gradient checkpointing is on"
            if (args.fp16 or args.bf16) and self.model.dtype == torch.float32:
                return "it mixes half precision with fp32 weights"
        return None

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        try:
            loss = super().training_step(*args, **kwargs)
        finally:
            os.environ.pop(HIDDEN_STATES, None)  # Unsloth leaves it on if its reference pass is interrupted
        if self.bypasses_wrapper and self.accelerator.num_processes > 1 and self.accelerator.sync_gradients:
            for weight in trainable(self.model).values():
                weight.grad = self.accelerator.reduce(weight.grad, "mean")
        if (updates := WATCHED.get()) and self.accelerator.sync_gradients:
            scale = self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1.0
            updates[-1].weights = copy_weights(self.model)
            for name, weight in trainable(self.model).items():
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                updates[-1].gradient[name] = gradient.cpu() / scale
        return loss

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if (updates := WATCHED.get()) is not None:
            if not updates or updates[-1].gradient:
                updates.append(Update())
            updates[-1].passes.append(inputs.get("pass") or _as_minibatch(inputs))
        return super().compute_loss(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.setdefault("entropy", math.nan)  # TRL writes its own over this. Unsloth measures none.
            if self.engine.logprob_difference is not None:
                logs["sampling/logprob_difference"] = self.engine.logprob_difference
        super().log(logs, *args, **kwargs)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        if not self.fast:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        limit = self.max_completion_length
        for_gradient = self.model.training
        completions = self.engine.generate(
            prompt_ids, limit, self.temperature, self.eos_token_ids, for_gradient
        )
        return (completions, None, None)[:GENERATION_OUTPUT_COUNT]

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not self.fast or model is self.ref_model:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )
        input_ids, attention_mask = input_ids.cpu(), attention_mask.cpu()
        prompts, replies = (
            [
                ids[mask.bool()].tolist()
                for ids, mask in zip(input_ids[:, part], attention_mask[:, part], strict=True)
            ]
            for part in (slice(-logits_to_keep), slice(-logits_to_keep, None))
        )
        size = kwargs.get("batch_size") or len(prompts)
        parts = []
        for first in range(0, len(prompts), size):
            rows = slice(first, first + size)
            pair = self.engine.logprobs(prompts[rows], replies[rows], self.temperature)
            parts.append([torch.nn.functional.pad(t, (0, logits_to_keep - t.shape[1])) for t in pair])
        logps, entropies = (torch.cat(column) for column in zip(*parts, strict=True))
        return logps, entropies, None

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """TRL shuffles replies before it cuts them into passes. We keep groups whole, so they share more.

        When each batch makes one update, its passes are only summed, and their order can't matter.
        """
        passes = self.args.steps_per_generation
        one_update = self.num_iterations == 1 and passes == self.args.gradient_accumulation_steps
        if not (self.fast and self.model.training and one_update):
            return super()._prepare_inputs(generation_batch)
        if self._step % passes == 0:
            self._buffered_inputs = split_tensor_dict(
                self._generate_and_score_completions(generation_batch), passes
            )
        return self._buffered_inputs[self._step % passes]


@dataclass
class Minibatch:
    """As many of a batch's replies as are in memory at once. Each list has an entry per reply."""

    prompts: list[list[int]]
    replies: list[list[int]]
    constraints: list[Constraint | None]
    chosen: list[list[int]]  # the places in the reply where the model had a choice
    advantages: list[float]
    batch_tokens: int = 0  # chosen in the whole batch, over all processes
    reference_logps: Tensor | None = None  # (replies, tokens), for the KL term
    old_logps: Tensor | None = None  # (replies, tokens), for a batch that makes several updates


@dataclass
class Update:
    """What went into one optimiser step, and its gradient before any clipping or whitening."""

    passes: list[Minibatch] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)
    gradient: dict[str, Tensor] = field(default_factory=dict)


WATCHED: ContextVar[list[Update] | None] = ContextVar("watched", default=None)


@contextmanager
def watch_updates() -> Iterator[list[Update]]:
    """The updates of the last trainer that was made in here."""
    updates: list[Update] = []
    token = WATCHED.set(updates)
    try:
        yield updates
    finally:
        WATCHED.reset(token)


def _as_minibatch(inputs: dict[str, Any]) -> Minibatch:
    prompts, replies = (
        [
            ids[mask.bool()].tolist()
            for ids, mask in zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True)
        ]
        for part in ("prompt", "completion")
    )
    chosen = [list(range(len(reply))) for reply in replies]
    return Minibatch(prompts, replies, [None] * len(replies), chosen, inputs["advantages"].tolist())


class BatchTrainer(SharedPrefixTrainer):
    """TRL's loop, optimiser and policy loss, on batches that are made elsewhere."""

    make_batch: Callable[[], list[Minibatch]]
    loss_of: Callable[[Minibatch], Tensor]

    def __init__(self, **options: Any) -> None:
        super().__init__(reward_funcs=_no_reward, **options)

    @property
    def bypasses_wrapper(self) -> bool:
        return True

    def policy_loss(self, part: Minibatch, logps: Tensor, entropy: Tensor) -> Tensor:
        """TRL's loss for one pass. `logps` and `entropy` are (replies, tokens)."""
        replies = pad_sequence([torch.tensor(reply) for reply in part.replies], batch_first=True)
        said = torch.zeros_like(replies)
        chosen = torch.zeros_like(replies)
        for row, reply in enumerate(part.replies):
            said[row, : len(reply)] = 1
            chosen[row, part.chosen[row]] = 1
        inputs = {
            "prompt_ids": replies[:, :0],  # TRL would need these only to compute `logps` itself
            "prompt_mask": replies[:, :0],
            "completion_ids": replies,
            "completion_mask": said,
            "tool_mask": chosen,  # its name for the tokens that were the model's own
            "advantages": torch.tensor(part.advantages),
            "num_items_in_batch": torch.tensor(part.batch_tokens),
            "ref_per_token_logps": part.reference_logps,
            "old_per_token_logps": part.old_logps,
        }
        inputs = {name: tensor.to(logps.device) for name, tensor in inputs.items() if tensor is not None}
        self.given = [(logps, entropy, None)]
        self.model.training = True  # TRL reads this flag to know that gradients are being accumulated
        return super()._compute_loss(self.model, inputs)

    def token_count(self, part: Minibatch) -> int:
        """What TRL's loss divides its sum by, over all passes and processes. Other terms should match it."""
        replies = len(part.replies) * self.args.gradient_accumulation_steps * self.args.world_size
        by_replies = {"dr_grpo": replies * self.max_completion_length, "luspo": replies}
        return by_replies.get(self.loss_type, max(1, part.batch_tokens))

    @contextmanager
    def reference(self) -> Iterator[StockEngine]:
        """An engine for the model that the KL term is measured against."""
        adapter: AbstractContextManager[Any] = nullcontext()
        if self.ref_model is None:
            adapter = use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)
        with adapter:
            yield self.engine if self.ref_model is None else StockEngine(self.ref_model)

    def _prepare_inputs(self, _: Any) -> dict[str, Any]:
        """TRL asks for each pass of an update in turn. The first makes the whole batch."""
        passes = self.args.gradient_accumulation_steps
        if not self.fast:  # the tree has no dropout, which would part what is sampled from what is trained
            self.model.eval()
        if self._step % (passes * self.num_iterations) == 0:
            self.passes = self.make_batch()
        return {"pass": self.passes[self._step % passes]}

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        return self.loss_of(inputs["pass"])

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor, None]:
        return self.given.pop()  # not kept, as it holds the pass's activations


def _no_reward(**_: Any) -> list[float]:
    raise AssertionError("TRL wants a reward function, but a batch is scored as it is made.")


# The tokens of some rows, and how many columns end each, to log-probabilities and entropies of that width.
Reader = Callable[[StockEngine, Sequence[tuple[int, ...]], int], tuple[Tensor, Tensor]]


class PromptTrainer(SharedPrefixTrainer):
    """TRL's whole step, or Unsloth's, on prompts that are drawn as training goes."""

    draw_prompts: Callable[[int], list[Any]]
    read_rows: Reader | None = None  # for a completion that is a whole episode

    @property
    def bypasses_wrapper(self) -> bool:
        return self.fast or self.read_rows is not None

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        prompts = self.draw_prompts(len(inputs) // self.num_generations)
        rows = [{"prompt": prompt} for prompt in prompts for _ in range(self.num_generations)]
        batch = super()._generate_and_score_completions(rows)
        self.advantages = batch["advantages"].tolist()
        return batch

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self.read_rows is None:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
            )
        engine = StockEngine(model) if model is self.ref_model else self.engine
        rows = [tuple(ids[mask.bool()].tolist()) for ids, mask in zip(input_ids, attention_mask, strict=True)]
        size = kwargs.get("batch_size") or len(rows)
        parts = [
            self.read_rows(engine, rows[i : i + size], logits_to_keep) for i in range(0, len(rows), size)
        ]
        logps, entropies = (torch.cat(column) for column in zip(*parts, strict=True))
        return logps, entropies, None


def exact_config(**settings: Any) -> GRPOConfig:
    """Unsloth's constructor advises against any KL term, and drops the scaling of Dr. GRPO's advantages."""
    later = {"beta": settings["beta"]}
    if settings["scale_rewards"] in ("group", True):
        later["scale_rewards"] = "group"
        settings["scale_rewards"] = "batch"
    with warnings.catch_warnings():  # its new name does not exist in the transformers that Unsloth needs
        warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated", FutureWarning)
        config = GRPOConfig(**settings | {"beta": 0.0})
    vars(config).update(later)
    return config


def make_trainer(kind: Callable[..., Any], agent: Any, config: GRPOConfig, **options: Any) -> Any:
    """A trainer for an agent's model, whose KL reference is that model as it is now."""
    beta = config.beta
    config.beta = beta if trl_keeps_reference(agent) else 0.0
    config._n_gpu = min(1, config.n_gpu)  # one GPU to a process
    if agent.backend.name == "unsloth":
        _keep_trls_gradient(config, agent.tokenizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")  # TRL's version is pinned
        trainer = kind(
            model=agent.model,
            processing_class=agent.tokenizer,
            engine=agent.engine,
            args=config,
            # TRL wants a dataset, but no list made now can know which states the policy will reach.
            train_dataset=Dataset.from_dict({"prompt": [""] * config.generation_batch_size}),
            **options,
        )
    trainer.remove_callback(PrinterCallback)
    if scaler := trainer.accelerator.scaler:  # a resumed run then restores its own
        scaler.load_state_dict(scaler.state_dict() | {"scale": FIRST_LOSS_SCALE})
    if beta and not trl_keeps_reference(agent):
        keep_reference(trainer, agent, beta)
    return trainer


def _keep_trls_gradient(config: GRPOConfig, tokenizer: Any) -> None:
    # Unsloth caps a token's KL at 10, so the tokens that have drifted furthest would not be pulled back.
    os.environ.setdefault("UNSLOTH_GRPO_KL_CAP", "none")
    pad = tokenizer.pad_token_id
    if pad != tokenizer.eos_token_id:
        # Unsloth finds the padding by its token, so one sampled inside a reply would spoil the gradient.
        config.generation_kwargs = {"suppress_tokens": [pad], **(config.generation_kwargs or {})}


def continue_after(trainer: Any, step: int) -> None:
    trainer.state.global_step = step
    trainer._globalstep_last_logged = step


def trl_keeps_reference(agent: Any) -> bool:
    """Stock TRL copies the starting adapter. Unsloth would use the base model, and full tuning a file."""
    return agent.backend.name != "unsloth" and not agent.profile.full_finetuning


def keep_reference(trainer: Any, agent: Any, beta: float) -> None:
    """Give a reference to a trainer that was built with none, by a `beta` of 0."""
    trainer.beta = trainer.args.beta = beta
    model = agent.model
    if agent.profile.full_finetuning:
        trainer.ref_model = _copy_model(model, trainer.temperature).requires_grad_(False).eval()
        return
    start = copy_weights(model)

    @contextmanager
    def starting_adapter() -> Iterator[None]:
        now = copy_weights(model)
        try:
            set_weights(model, start)
            yield
        finally:
            set_weights(model, now)

    model.disable_adapter = starting_adapter  # the trainer enters this for its reference pass


def _copy_model(model: Any, temperature: float) -> Any:
    """TRL and accelerate set a `forward` on the instance that would compute with the original's weights."""
    model_copy = copy.deepcopy(model)
    vars(model_copy).pop("forward", None)
    if hasattr(trl_utils, "add_fused_lm_head"):  # from TRL 1.15, a reference model needs one of its own
        trl_utils.add_fused_lm_head(model_copy, temperature=temperature)
    return model_copy


def drop_reference(agent: Any) -> None:
    """Leave the model as it would be loaded, and free what training held."""
    if "ref" in getattr(agent.model, "peft_config", {}):
        agent.model.delete_adapter("ref")
    vars(agent.model).pop("disable_adapter", None)
    agent.model.eval()
    agent.engine = agent.new_engine()
