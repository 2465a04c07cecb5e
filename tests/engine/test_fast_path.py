"""The tree must give what stock TRL and transformers give."""

import copy
import random
from collections import Counter

import pytest
import torch
from datasets import Dataset
from grpo_course import SharedPrefixTrainer, get_profile, grpo_config, load_agent
from grpo_course.engine import engines as engine_module
from grpo_course.engine.engines import StockEngine, TreeEngine
from grpo_course.engine.fast import attention, forward
from grpo_course.engine.fast.kernels import kernel
from grpo_course.engine.fast.native import build
from grpo_course.engine.fast.tree import Tree
from grpo_course.engine.selection import make_engine
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from peft import LoraConfig, get_peft_model
from trl import GRPOTrainer

TOKENIZER = tiny_tokenizer()
END = TOKENIZER.eos_token_id
PROMPTS = [
    "hour 2, store 50%, room hot",
    "hour 2, store 5%",
    "price peak, and a rather longer prompt",
    "hour 2",
]
PROMPT_IDS = [TOKENIZER.encode(prompt) for prompt in PROMPTS]


def make_model(family="llama", lora=None, published_in=torch.float32, **changes):
    """Random weights everywhere, biases and adapters included, so that no term can go missing unseen."""
    model = tiny_model(TOKENIZER, family, initializer_range=0.1, **changes)
    for weight in model.parameters():
        weight.data = weight.data.to(published_in).float()
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear", **(lora or {})}))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "bias" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return model.eval()


@pytest.fixture(params=[("llama", torch.float32), ("qwen2", torch.bfloat16)], ids=["llama", "qwen2"])
def model(request):
    family, published_in = request.param
    return make_model(family, published_in=published_in)


@pytest.fixture(params=["compiled", "torch"], autouse=True)
def kernels(request, monkeypatch):
    """Every test here runs on both."""
    if request.param == "torch":
        monkeypatch.setattr(build, "kernels_here", lambda: None)
    elif not build.kernels_here():
        pytest.skip("The compiled kernels need Linux, an x86 processor and gcc.")
    return request.param


@pytest.fixture
def small_limits(monkeypatch):
    """Make small batches cross every boundary that large ones do."""
    monkeypatch.setattr(attention, "BLOCK", 7)
    monkeypatch.setattr(forward, "PASS_NODES", 20)
    monkeypatch.setattr(engine_module, "SAMPLE_ROWS", 6)


def make_trainer(kind, model, folder, rollout=None, **changes):
    config = grpo_config(get_profile("dry").but(group_size=4, steps=2), str(folder), **changes)
    config.max_completion_length = 10
    return kind(
        model=copy.deepcopy(model),
        processing_class=TOKENIZER,
        args=config,
        reward_funcs=lambda completion_ids, **_: [sum(ids) % 7 / 7 for ids in completion_ids],
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        rollout_func=rollout,
    )


def first_gradient(trainer):
    """Run one real training step, with the policy moved off its reference, and catch the gradient."""
    torch.manual_seed(1)
    named = {name: weight for name, weight in trainer.model.named_parameters() if ".default." in name}
    for weight in named.values():
        weight.data += 0.02 * torch.randn_like(weight)
    caught = {}
    trainer.args.max_steps, trainer.args.max_grad_norm = 1, 0
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: caught.update({name: weight.grad.clone() for name, weight in named.items()})
    )
    trainer.train()
    return torch.cat([caught[name].flatten() for name in sorted(named)])


def assert_same_gradient(ours, stock):
    assert stock.abs().max() > 1e-2
    torch.testing.assert_close(ours, stock, atol=1e-5, rtol=1e-4)


def awkward_rollout(prompts, trainer):
    """Unequal lengths, a duplicate, a reply that is another's prefix, and tokens that carry no loss."""
    replies = [[40, 41, 42, END], [40, 41, 42, END], [40, 41], [40, 50, 51, 52, 53, 54, 55, END]]
    masks = [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1], [1, 1, 0, 0, 0, 1, 1, 1]]
    rows = range(len(prompts))
    return {
        "prompt_ids": [TOKENIZER.encode(prompt) for prompt in prompts],
        "completion_ids": [replies[i % 4] for i in rows],
        "env_mask": [masks[i % 4] for i in rows],
        "logprobs": None,
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"beta": 0.0},
        {"beta": 0.5},
        {"beta": 0.5, "temperature": 0.7, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4},
        {"beta": 0.5, "mask_truncated_completions": True, "loss_type": "grpo"},
    ],
)
def test_gradients_equal_stock_trl(model, changes, tmp_path, small_limits, kernels):
    ours, stock = (
        make_trainer(k, model, tmp_path, awkward_rollout, **changes)
        for k in (SharedPrefixTrainer, GRPOTrainer)
    )
    assert ours.fast and ours.engine.compiled == (kernels == "compiled")
    assert_same_gradient(first_gradient(ours), first_gradient(stock))


@pytest.mark.parametrize("kept_bytes", [2**30, 0])
@pytest.mark.parametrize("lora", [{}, {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_gradients_of_sampled_replies_equal_stock_trl(
    family, lora, kept_bytes, tmp_path, monkeypatch, small_limits
):
    """Here the gradient pass reads the sampler's activations, if there was room to keep them."""
    monkeypatch.setattr(forward, "KEPT_BYTES", kept_bytes)
    model, sampled = make_model(family, lora), []
    ours, stock = (
        make_trainer(kind, model, tmp_path, beta=0.5) for kind in (SharedPrefixTrainer, GRPOTrainer)
    )
    sample = ours._generate_single_turn
    ours._generate_single_turn = lambda *args: sampled.append(sample(*args)) or sampled[-1]
    stock._generate_single_turn = lambda *args: sampled[-1]
    assert_same_gradient(first_gradient(ours), first_gradient(stock))
    stack = ours.engine.stacks["default",]
    assert (stack.nodes_computed == len(stack.tree)) == bool(kept_bytes)


@pytest.mark.parametrize(
    ("family", "lora"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("mistral", {}), ("llama", {"use_dora": True})],
)
@pytest.mark.parametrize("grad", [False, True])
def test_log_probabilities_equal_stock_trl(family, lora, grad, tmp_path, small_limits):
    model = make_model(family, lora, sliding_window=None)
    ids = torch.randint(3, 6, (12, 14), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[::2, :3] = mask[::3, -2:] = 0
    ids[4:8] = ids[:4]
    with torch.set_grad_enabled(grad):
        ours, stock = (
            trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 6, compute_entropy=True)[:2]
            for trainer in (
                make_trainer(k, model, tmp_path, beta=0.0) for k in (SharedPrefixTrainer, GRPOTrainer)
            )
        )
    for mine, theirs in zip(ours, stock, strict=True):
        torch.testing.assert_close(mine, theirs * mask[:, -6:], atol=1e-4, rtol=0)


def test_greedy_output_is_identical_with_right_and_wrong_drafts(model, small_limits):
    tree, prompts = TreeEngine(model), PROMPT_IDS * 2
    expected = StockEngine(model).generate(prompts, 16, 0, {END})
    stop = {END, expected[0][5]}
    expected = StockEngine(model).generate(prompts, 16, 0, stop)
    assert len({len(reply) for reply in expected}) > 1
    for _ in range(30):
        tree.drafter.learn([*expected[1][:4], 7, 8, 9])
    for _ in range(4):
        tree.stack().forget()
        assert tree.generate(prompts, 16, 0, stop) == expected


def test_a_later_turn_computes_only_its_new_tokens(model):
    tree = TreeEngine(model)
    (reply,) = tree.generate(PROMPT_IDS[:1], 4, 0, {END})
    before, history = tree.stack().nodes_computed, [PROMPT_IDS[0] + reply + [60, 61]]
    assert tree.generate(history, 1, 0, {END}) == StockEngine(model).generate(history, 1, 0, {END})
    assert tree.stack().nodes_computed - before == 3  # the reply's last token, and the two new ones


def test_greedy_decoding_keeps_only_what_its_new_prompts_share_with_earlier_ones():
    model = make_model(lora={"target_modules": ["q_proj"], "layers_to_transform": [1]})
    tree, prompts = TreeEngine(model), [[7, 8, 9, 10], [20, 21]]
    tree.generate([[5, 6], [7, 8, 9, 30], [20, 31]], 3, 0, {END})
    before = tree.trunk.nodes_computed
    assert tree.generate(prompts, 1, 0, {END}) == StockEngine(model).generate(prompts, 1, 0, {END})
    assert len(tree.trunk.tree) == len(tree.stack().tree) == 6 and tree.trunk.nodes_computed - before == 2
    with torch.no_grad():
        torch.testing.assert_close(*(e.next_logits(prompts, None) for e in (tree, StockEngine(model))))


def test_a_large_tree_is_cut_back_to_its_first_nodes(model):
    tree = TreeEngine(model)
    with torch.no_grad():
        first = tree.next_logits(PROMPT_IDS, None)
        assert tree.stack(16).tree.tokens == PROMPT_IDS[0][:2]
        torch.testing.assert_close(tree.next_logits(PROMPT_IDS, None), first)


def test_only_training_on_torchs_kernels_copies_the_weights(model, tmp_path, kernels):
    def copies(engine):
        return [vars(frozen).get("_forward") for frozen in engine.operations.shared.values()]

    tree, trainer = TreeEngine(model), make_trainer(SharedPrefixTrainer, model, tmp_path)
    assert tree.generate(PROMPT_IDS, 4, 0, {END}) == trainer.engine.generate(PROMPT_IDS, 4, 0, {END})
    assert not any(copies(tree))
    expected = kernels == "torch" and bool(kernel(model.get_output_embeddings().weight))
    assert set(map(bool, copies(trainer.engine))) == {expected}


def test_the_frozen_layers_never_redo_an_old_batch_for_the_reference():
    """The reference outlives many policies, so it may hold tokens that the layers below have dropped."""
    tree = TreeEngine(make_model(lora={"target_modules": ["q_proj"], "layers_to_transform": [1]}))
    tree.generate(PROMPT_IDS, 8, 0, {END})
    tree.trunk.forget()
    before = tree.trunk.nodes_computed
    tree.generate([[7, 8, 9]], 1, 0, {END})
    assert tree.trunk.nodes_computed - before == 3


@pytest.mark.parametrize("most", [1000, 30])
def test_a_large_batch_is_computed_once_if_there_is_room_and_is_exact_either_way(most, monkeypatch):
    for name, value in {"SAMPLE_ROWS": 2, "KEPT_NODES": 10, "MOST_KEPT_NODES": most}.items():
        monkeypatch.setattr(engine_module, name, value)
    model = make_model(lora={"target_modules": ["q_proj"], "layers_to_transform": [1]})
    tree, prompts = TreeEngine(model), PROMPT_IDS * 3
    replies = tree.generate(prompts, 8, 1.0, {END}, for_gradient=True)
    sampled = [stack.nodes_computed for stack in (tree.trunk, tree.stacks["default",])]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    ours, stock = (
        torch.autograd.grad(engine.logprobs(prompts, replies)[0].mean(), weights)
        for engine in (tree, StockEngine(model))
    )
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=0)
    assert ([stack.nodes_computed for stack in (tree.trunk, tree.stacks["default",])] == sampled) == (
        most > 30
    )


def test_sampling_between_the_forward_and_backward_passes_leaves_the_gradient_alone(model):
    tree, weights = TreeEngine(model), [weight for weight in model.parameters() if weight.requires_grad]
    replies = tree.generate(PROMPT_IDS, 6, 1.0, {END}, for_gradient=True)
    ours, stock = (engine.logprobs(PROMPT_IDS, replies)[0].mean() for engine in (tree, StockEngine(model)))
    tree.stack().forget()
    tree.generate(PROMPT_IDS[::-1], 6, 1.0, {END}, for_gradient=True)
    assert_same_gradient(
        *(torch.cat([g.flatten() for g in torch.autograd.grad(y, weights)]) for y in (ours, stock))
    )


@pytest.mark.parametrize(
    "lora", [{"r": 1}, {"r": 19, "rank_pattern": {"k_proj": 3}, "use_rslora": True}, {"use_dora": True}]
)
@pytest.mark.parametrize(
    "shape", [{}, {"num_key_value_heads": 1}, {"num_key_value_heads": 4}, {"head_dim": 6}]
)
def test_the_gradient_is_right_for_any_ranks_and_heads(lora, shape):
    model, replies = make_model(lora=lora, **shape), [[40, 41], [40, 50, 51], [7], [8, 9]]
    weights = [weight for name, weight in model.named_parameters() if "lora_" in name]
    ours, stock = (
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(e.logprobs(PROMPT_IDS, replies)[0].mean(), weights)]
        )
        for e in (TreeEngine(model), StockEngine(model))
    )
    assert_same_gradient(ours, stock)


@pytest.mark.parametrize("temperature", [0, 1.0])
@pytest.mark.parametrize("layer", ["q_proj", "k_proj", "gate_proj"])
def test_a_weight_that_is_not_a_number_is_an_error_and_no_reply(layer, temperature):
    model = make_model()
    next(w for name, w in model.named_parameters() if f"{layer}.lora_B" in name).data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError):
        TreeEngine(model).generate(PROMPT_IDS, 2, temperature, {END})


@torch.no_grad()
def test_a_copy_of_an_engine_reads_its_own_weights(model):
    tree = TreeEngine(model)
    expected = tree.next_logits(PROMPT_IDS, None)
    twin = copy.deepcopy(tree)
    twin.forget()
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(twin.next_logits(PROMPT_IDS, None), expected)


def test_an_adapter_that_moves_in_memory_is_followed(model):
    tree = TreeEngine(model)
    before = tree.generate(PROMPT_IDS, 8, 0, {END})
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data = -3 * weight.data
    assert (
        before
        != tree.generate(PROMPT_IDS, 8, 0, {END})
        == StockEngine(model).generate(PROMPT_IDS, 8, 0, {END})
    )


def test_nothing_stale_survives_a_change_of_weights(model):
    tree, stock = TreeEngine(model), StockEngine(model)
    before = tree.generate(PROMPT_IDS, 8, 0, {END})
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data *= -3
    assert before != tree.generate(PROMPT_IDS, 8, 0, {END}) == stock.generate(PROMPT_IDS, 8, 0, {END})
    with model.disable_adapter():
        assert tree.generate(PROMPT_IDS, 8, 0, {END}) == stock.generate(PROMPT_IDS, 8, 0, {END})


@pytest.mark.parametrize("kind", [TreeEngine, StockEngine])
def test_sampling_follows_the_models_distribution(model, kind):
    """Two-token replies, against their exact probabilities: each count lies within four standard errors."""
    torch.manual_seed(0)
    draws, temperature = 3000, 0.6
    counts = Counter(map(tuple, kind(model).generate(PROMPT_IDS[:1] * draws, 2, temperature, {END})))
    replies, seen = zip(*counts.most_common(10), strict=True)
    with torch.no_grad():
        p = StockEngine(model).logprobs(PROMPT_IDS[:1] * 10, replies, temperature)[0].sum(1).exp()
    assert p.sum() > 0.15 and p.max() < 0.9
    assert ((torch.tensor(seen) / draws - p).abs() < 4 * (p * (1 - p) / draws).sqrt()).all()


def test_drafts_change_no_sampled_reply(model):
    plain, drafting = TreeEngine(model), TreeEngine(model)
    for reply in plain.generate(PROMPT_IDS[:1], 8, 0, {END}) * 9:
        drafting.drafter.learn(reply)
    replies = []
    for engine in (plain, drafting):
        torch.manual_seed(0)
        replies.append(engine.generate(PROMPT_IDS * 8, 8, 0.3, {END}))
    assert replies[0] == replies[1]


def test_a_node_sees_exactly_its_ancestors():
    tree, rng = Tree(), random.Random(0)
    paths = [tree.add(rng.choices(range(3), k=rng.randint(1, 8))) for _ in range(30)]
    ancestors = {node: path[: depth + 1] for path in paths for depth, node in enumerate(path)}
    for start in (0, 11, len(tree) - 1):
        for node, row in enumerate(tree.visibility(start, len(tree)), start):
            assert row.nonzero()[0].tolist() == ancestors[node]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 4}, "sliding-window"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "sliding-window",
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent"),
        ("gemma", {}, "architecture"),
        ("llama", {"lora": {"lora_dropout": 0.1}}, "dropout"),
        ("llama", {"lora": {"modules_to_save": ["lm_head"]}}, "outside a LoRA"),
    ],
)
def test_other_models_take_the_stock_path_and_say_so(family, changes, reason):
    with pytest.warns(UserWarning, match=f"stock path, because .*{reason}"):
        engine = make_engine(make_model(family, **changes))
    assert type(engine) is StockEngine
    assert len(engine.generate(PROMPT_IDS, 3, 0, {END})) == 4


def test_other_sampling_settings_take_the_stock_path_and_say_so(tmp_path):
    with pytest.warns(UserWarning, match="more than a temperature"):
        trainer = make_trainer(SharedPrefixTrainer, make_model(), tmp_path, top_p=0.9)
    assert not trainer.fast and first_gradient(trainer).abs().max() > 0


def test_one_setting_turns_it_off():
    assert type(load_agent(get_profile("dry")).engine) is TreeEngine
    assert type(load_agent(get_profile("dry").but(shared_prefixes=False)).engine) is StockEngine


def test_bf16_products_keep_log_probabilities_within_0_05_and_the_gradient_within_3_percent(model):
    narrow, weights = TreeEngine(model, "bf16"), [w for w in model.parameters() if w.requires_grad]
    torch.manual_seed(0)
    replies = narrow.generate(PROMPT_IDS, 8, 1.0, {END}, for_gradient=True)
    ours, exact = (engine.logprobs(PROMPT_IDS, replies)[0] for engine in (narrow, StockEngine(model)))
    assert 0 < (ours - exact).abs().mean() < 0.05
    ours, exact = (
        torch.cat([g.flatten() for g in torch.autograd.grad(y.sum(), weights)]) for y in (ours, exact)
    )
    assert (ours - exact).norm() < 0.03 * exact.norm()


def test_the_faster_precision_is_taken_only_if_asked_for_and_the_plain_back_end_is_not_named(monkeypatch):
    monkeypatch.setattr("grpo_course.core.agent.fastest_precision", lambda _: "bf16")
    assert {get_profile(name).precision for name in ("dry", "cpu", "t4")} == {"fp32"}
    profile = get_profile("dry").but(precision="auto")
    assert load_agent(profile).engine.precision == "bf16"
    assert load_agent(profile.but(backend="plain")).engine.precision == "fp32"


def test_a_greedy_reply_is_computed_once_for_each_set_of_weights(model):
    tree = TreeEngine(model)
    first = tree.generate(PROMPT_IDS, 4, 0, {END})
    tree.stack().forget()
    before = tree.stack().nodes_computed
    assert tree.generate(PROMPT_IDS, 4, 0, {END}) == first and tree.stack().nodes_computed == before
