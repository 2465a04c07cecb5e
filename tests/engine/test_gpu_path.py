"""The GPU path must give what stock TRL and transformers give.

Each test runs on a CPU, where `RecordedGraph` stands in for a CUDA graph, and with `pytest -m gpu` on CUDA.
"""

import copy
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from datasets import Dataset
from grpo_course import SharedPrefixTrainer
from grpo_course.engine import selection
from grpo_course.engine.choices import read
from grpo_course.engine.constraints import Vocabulary
from grpo_course.engine.engines import StockEngine
from grpo_course.engine.gpu import engine as engine_module, sampler as sampler_module
from grpo_course.engine.gpu.engine import GraphEngine
from grpo_course.engine.gpu.graphs import GraphCache
from grpo_course.engine.gpu.packing import pack_sequences
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import GRPOConfig, GRPOTrainer

TOKENIZER = tiny_tokenizer()
EOS = TOKENIZER.eos_token_id
PROMPTS = ["hour 2, store 50%, room hot", "hour 2, store 5%", "price peak, and a longer prompt", "hour 2"]
PROMPT_IDS = [TOKENIZER.encode(prompt) for prompt in PROMPTS]
SCHEMA = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["off", "a much longer value, with forced tokens"]},
        "a key that takes more than one chunk of forced tokens": {
            "type": "integer",
            "minimum": 0,
            "maximum": 99,
        },
        "note": {"type": "string", "maxLength": 4},
    },
    "required": ["mode", "a key that takes more than one chunk of forced tokens", "note"],
    "additionalProperties": False,
}


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on their original tensors and scalars."""

    HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "equal", "lift_fresh")

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in self.HOST_OPERATORS, f"{operator} needs the host"
        output = operator(*args, **kwargs or {})
        if not operator.is_view:
            # `detach` keeps the storage, even if the tensor is later given another through `.data`.
            call = (args, kwargs or {}, output)
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return output

    def replay(self):
        for operator, args, kwargs, output in self.calls:
            for old, new in zip(tree_leaves(output), tree_leaves(operator(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def run_recorded(self, key, function):
    if key in self.graphs:
        return self.graphs[key].replay()
    with RecordedGraph() as self.graphs[key]:
        function()
    self.capture_count += 1


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("There is no CUDA GPU.")
    if request.param == "cpu":
        monkeypatch.setattr(GraphCache, "run", run_recorded)
    monkeypatch.setattr(selection, "is_gpu_model", lambda _: True)
    with warnings.catch_warnings():  # a fallback would hide a failure
        warnings.filterwarnings("error", ".*(stock path|several times slower)")
        yield request.param


def add_lora(model, **options):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear", **options}))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model


def make_model(device, family="qwen2", lora=None, **changes):
    model = tiny_model(TOKENIZER, family, initializer_range=0.1, **changes)
    return (model if lora is False else add_lora(model, **lora or {})).to(device).eval()


def compute_gradient(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, weights)])


def assert_relatively_close(actual, expected, tolerance):
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() < tolerance * expected.norm()


def test_packing_stores_each_distinct_prefix_once():
    rng = np.random.default_rng(0)
    for _ in range(50):
        sequences = [rng.integers(3, size=rng.integers(1, 7)).tolist() for _ in range(rng.integers(1, 12))]
        batch = pack_sequences(sequences, torch.device("cpu"))
        prefixes = {tuple(s[: length + 1]) for s in sequences for length in range(len(s))}
        assert len(batch.token_ids) == len(prefixes)
        assert batch.row_indices.ravel()[batch.output_indices].tolist() == list(range(len(prefixes)))
        for sequence, indices in zip(sequences, batch.token_indices, strict=True):
            assert batch.token_ids[indices].tolist() == sequence
            assert batch.position_ids[indices].tolist() == list(range(len(sequence)))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", False),
        ("qwen2", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}),
        ("qwen3", {"rank_pattern": {"k_proj": 3}, "use_rslora": True}),
        ("gemma", {}),
        ("olmo2", {}),
        ("phi3", {}),
        ("gpt_neox", {}),
    ],
)
def test_greedy_output_and_gradient_equal_transformers(device, family, lora):
    model = make_model(device, family, lora)
    engine, stock = selection.make_engine(model), StockEngine(model)
    prompts = PROMPT_IDS + PROMPT_IDS[:1]
    stop_ids = {EOS, stock.generate(prompts, 12, 0, {EOS})[0][5]}
    completions = stock.generate(prompts, 12, 0, stop_ids)
    assert engine.generate(prompts, 12, 0, stop_ids) == completions
    assert engine.sampler.graphs.capture_count == 1 and engine.logprob_difference < 1e-4
    actual, expected = (e.logprobs(prompts, completions, 0.7) for e in (engine, stock))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_relatively_close(*(compute_gradient(model, logps.sum()) for logps, _ in (actual, expected)), 1e-4)


@pytest.mark.parametrize(
    ("free_bytes", "is_checkpointed", "is_split"), [(1e9, 0, 0), (3e6, 1, 0), (5e5, 1, 1)]
)
def test_free_memory_selects_checkpointing_and_keeps_the_gradient(
    device, free_bytes, is_checkpointed, is_split, monkeypatch
):
    monkeypatch.setattr(engine_module, "get_free_bytes", lambda _: free_bytes)
    monkeypatch.setattr(engine_module, "LOGITS_PER_CHUNK", 7 * len(TOKENIZER))
    model, prompts = make_model(device, num_hidden_layers=6), [p for p in PROMPT_IDS for _ in range(3)]
    engine = GraphEngine(model)
    completions = engine.generate(prompts, 6, 1.0, {EOS})
    completions[1], completions[2] = completions[0], completions[0][:2]
    sequences = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    batches = engine._split_into_micro_batches(sequences, engine_module.MEMORY_FRACTION * free_bytes)
    assert (batches[0].use_checkpointing, len(batches) > 1) == (is_checkpointed, is_split)
    actual, expected = (read(e, prompts, completions, [None] * 12, 0.7) for e in (engine, StockEngine(model)))
    torch.testing.assert_close(vars(actual), vars(expected), atol=1e-4, rtol=0)
    gradients = (compute_gradient(model, (r.logps + r.pull).sum()) for r in (actual, expected))
    assert_relatively_close(*gradients, 1e-4)


@pytest.mark.parametrize("length_multiple", [128, 8])
@pytest.mark.parametrize("temperature", [0, 1.0])
def test_constrained_completions_equal_the_stock_engine(device, temperature, length_multiple, monkeypatch):
    """With a multiple of 8, the forced tokens outgrow the cache."""
    monkeypatch.setattr(sampler_module, "LENGTH_MULTIPLE", length_multiple)
    model, prompts = make_model(device), PROMPT_IDS * 3
    constraints = [Vocabulary(TOKENIZER).constraint(SCHEMA)] * len(prompts)
    engines = GraphEngine(model), StockEngine(model)
    for seed in range(2):
        completions = []
        for engine in engines:
            torch.manual_seed(seed)
            completions.append(engine.generate(prompts, 10, temperature, {EOS}, constraints=constraints))
        assert completions[0] == completions[1]
    readings = (read(engine, prompts, completions[0], constraints, 1.0) for engine in engines)
    assert_relatively_close(*(compute_gradient(model, (r.logps + r.pull).sum()) for r in readings), 1e-4)


def test_sampling_follows_the_model_distribution(device):
    """The count of each frequent two-token completion is within four standard errors of its probability."""
    model, sample_count, temperature = make_model(device), 3000, 0.6
    torch.manual_seed(0)
    samples = GraphEngine(model).generate(PROMPT_IDS[3:] * sample_count, 2, temperature, {EOS})
    completions, counts = zip(*Counter(map(tuple, samples)).most_common(10), strict=True)
    with torch.no_grad():
        p = StockEngine(model).logprobs(PROMPT_IDS[3:] * 10, completions, temperature)[0].sum(1).exp().cpu()
    assert p.sum() > 0.15 and p.max() < 0.9
    assert ((torch.tensor(counts) / sample_count - p).abs() < 4 * (p * (1 - p) / sample_count).sqrt()).all()


def test_a_seed_gives_the_same_samples_before_and_after_capture(device):
    engine, samples = GraphEngine(make_model(device)), []
    for _ in range(2):
        torch.manual_seed(0)
        samples.append(engine.generate(PROMPT_IDS, 12, 1.0, {EOS}))
    assert samples[0] == samples[1] != engine.generate(PROMPT_IDS, 12, 1.0, {EOS})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_replay_reads_the_current_weights(device, precision):
    """Under autocast, and after `empty_cache`, a graph that had captured cached casts would be stale."""
    model = make_model(device)
    engine = GraphEngine(model, precision)
    weights = [weight for name, weight in model.named_parameters() if "lora_B" in name]

    def generate():
        with torch.autocast(device, torch.float16):
            completions = engine.generate(PROMPT_IDS, 8, 0, {EOS})
        assert completions == GraphEngine(model, precision).generate(PROMPT_IDS, 8, 0, {EOS})
        torch.cuda.empty_cache()
        return str(completions)

    outputs = [generate()]
    for weight in weights:
        weight.data *= -3
    outputs.append(generate())
    for weight in weights:
        weight.data = weight.data * -2
    outputs.append(generate())
    with model.disable_adapter():
        outputs.append(generate())
    assert len(set(outputs)) == 4 and generate() == outputs[2]


def test_a_wrong_sampler_is_replaced_before_its_samples_are_used(device, monkeypatch):
    model = make_model(device)
    engine = GraphEngine(model)
    decode = sampler_module.GraphSampler._decode
    monkeypatch.setattr(sampler_module.GraphSampler, "_decode", lambda *args: decode(*args) * 0.9)
    with pytest.warns(UserWarning, match="sampler's log-probabilities differ"):
        completions = engine.generate(PROMPT_IDS, 8, 0, {EOS})
    assert completions == StockEngine(model).generate(PROMPT_IDS, 8, 0, {EOS})
    assert engine.sampler is None and engine.logprob_difference > 0.01


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA GPU.")
def test_a_failed_capture_continues_eagerly():
    model = make_model("cuda")
    model.get_output_embeddings().register_forward_hook(
        lambda _, __, logits: logits + 0 * logits.sum().item()
    )
    with pytest.warns(UserWarning, match="CUDA graph capture failed"):
        completions = GraphEngine(model).generate(PROMPT_IDS, 8, 0, {EOS})
    assert completions == StockEngine(model).generate(PROMPT_IDS, 8, 0, {EOS})
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_nan_weights_raise(device, temperature):
    model = make_model(device)
    next(w for name, w in model.named_parameters() if "k_proj.lora_B" in name).data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        GraphEngine(model).generate(PROMPT_IDS, 2, temperature, {EOS})


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 4}, "sliding-window"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent"),
        ("granite", {"logits_scaling": 4.0}, "changes its log-probabilities"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "softcap"),
    ],
)
def test_unsupported_models_take_the_stock_path(device, family, changes, reason):
    with pytest.warns(UserWarning, match=f"stock path, because .*{reason}"):
        assert type(selection.make_engine(make_model(device, family, **changes))) is StockEngine


def compute_first_gradient(trainer_class, model, output_directory, samples, **options):
    """One step with TRL's defaults. The first call records `samples`, and the second replays them."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # it would keep another test's device
    defaults = {"bf16": False, "num_generations": 4, "per_device_train_batch_size": 8, "max_grad_norm": 0}
    config = GRPOConfig(
        str(output_directory),
        max_steps=1,
        max_completion_length=10,
        gradient_accumulation_steps=2,
        use_cpu=model.device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **defaults | options,
    )
    trainer = trainer_class(
        model=model,
        processing_class=TOKENIZER,
        args=config,
        reward_funcs=lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids],
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
    )
    generate = trainer._generate_single_turn
    trainer._generate_single_turn = lambda *args: (
        samples[0] if samples else samples.setdefault(0, generate(*args))
    )
    if scaler := trainer.accelerator.scaler:
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    generator = torch.Generator().manual_seed(1)
    for weight in weights:  # moves the policy away from its KL reference
        weight.data = weight.data.float() + 0.02 * torch.randn(weight.shape, generator=generator).to(
            weight.device
        )
    gradients = []
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: gradients.extend(weight.grad.flatten().clone() for weight in weights)
    )
    trainer.train()
    AcceleratorState._reset_state(reset_partial_state=True)
    return torch.cat(gradients), trainer.state.log_history[0]


@pytest.mark.parametrize(
    ("lora", "options"),
    [
        ({}, {"beta": 0.5, "temperature": 0.7}),
        ({}, {"beta": 0.5, "mask_truncated_completions": True}),
        (False, {}),
    ],
)
def test_trainer_gradient_equals_stock_trl(device, lora, options, tmp_path):
    model, samples = make_model(device, lora=lora), {}
    (actual, log), (expected, _) = (
        compute_first_gradient(trainer_class, copy.deepcopy(model), tmp_path, samples, **options)
        for trainer_class in (SharedPrefixTrainer, GRPOTrainer)
    )
    assert log["sampling/logprob_difference"] < 1e-4
    if options.get("mask_truncated_completions"):  # the random model never stops, so every token is masked
        assert not actual.any() and not expected.any()
    else:
        assert_relatively_close(actual, expected, 1e-4)


@pytest.mark.parametrize("weights", ["fp32", "fp16", "4-bit", "4-bit with fp32 embeddings"])
def test_fp16_gradient_is_close_to_transformers(device, weights, tmp_path):
    tiny_model(TOKENIZER, "qwen2").save_pretrained(tmp_path)
    options = {"dtype": torch.float32 if weights == "fp32" else torch.float16, "device_map": device}
    if "4-bit" in weights:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_compute_dtype=torch.half
        )
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    model = add_lora(prepare_model_for_kbit_training(model) if "embeddings" in weights else model).eval()
    engine = selection.make_engine(model, precision="fp16")
    completions = engine.generate(PROMPT_IDS * 2, 8, 1.0, {EOS})
    assert engine.logprob_difference < 0.02
    with torch.autocast(device, torch.float16):
        actual, expected = (e.logprobs(PROMPT_IDS * 2, completions)[0] for e in (engine, StockEngine(model)))
        with torch.no_grad():
            torch.testing.assert_close(
                engine.logprobs(PROMPT_IDS * 2, completions)[0], actual, atol=0.02, rtol=0
            )
    assert_relatively_close(*(compute_gradient(model, logps.sum()) for logps in (actual, expected)), 0.02)
