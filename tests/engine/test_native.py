"""The compiled kernels against torch, in each instruction set that this processor has."""

import random
import warnings
from types import SimpleNamespace

import pytest
import torch
from grpo_course.engine.engines import TreeEngine
from grpo_course.engine.fast.attention import Rows
from grpo_course.engine.fast.native import build
from grpo_course.engine.fast.native.linear import NativeFrozen
from grpo_course.engine.fast.native.nodes import NativeRowwise
from grpo_course.engine.fast.operations import Operations
from grpo_course.engine.fast.rowwise import Rowwise
from grpo_course.engine.fast.tree import Tree
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from peft import LoraConfig, get_peft_model

pytestmark = pytest.mark.skipif(not build.kernels_here(), reason="They need Linux, an x86 processor and gcc.")
TOKENIZER = tiny_tokenizer()


@pytest.fixture(scope="module", params=["native", "avx2"])
def kernels(request, tmp_path_factory):
    if request.param == "native":
        return build.kernels_here()
    return build.compiled("gcc", ["-march=haswell"], tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def assert_near(ours, exact):
    assert (ours - exact).abs().max() <= 3e-6 * exact.abs().max()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("rows", "inputs", "widths"),
    [(1, 2, [2]), (17, 38, [46, 6, 34]), (64, 1600, [40]), (50, 34, [1570]), (800, 48, [32, 16])],
)
def test_a_product_of_any_shape_is_as_exact_as_its_precision(
    kernels, threads, precision, rows, inputs, widths
):
    """In bf16 the factors are rounded, and nothing else is."""
    if precision == "bf16" and not kernels.has_bf16:
        pytest.skip("This instruction set has no bf16.")

    def read(factor):
        return (factor.bfloat16() if precision == "bf16" else factor).double()

    layers = [torch.nn.Linear(inputs, width).requires_grad_(False) for width in widths]
    frozen = NativeFrozen(layers, precision, kernels)
    weight, bias = (torch.cat([getattr(layer, name) for layer in layers]) for name in ("weight", "bias"))
    x, dy = torch.randn(rows, inputs), torch.randn(sum(widths), rows).T
    assert_near(frozen.forward(x), read(x) @ read(weight).T + bias)
    assert_near(frozen.backward(dy), read(dy) @ read(weight))


def test_bf16_goes_in_pairs_so_an_odd_vocabulary_gets_its_gradient_in_fp32(kernels):
    head, dy = torch.nn.Linear(32, 101).requires_grad_(False), torch.randn(3, 101)
    assert_near(NativeFrozen([head], "bf16", kernels).backward(dy), dy @ head.weight)


def test_an_input_of_the_wrong_kind_is_refused_before_the_kernel_reads_it(kernels):
    frozen = NativeFrozen([torch.nn.Linear(32, 16)], "fp32", kernels)
    with pytest.raises(ValueError, match="32 inputs, not 31"):
        frozen.forward(torch.ones(2, 31))
    with pytest.raises(TypeError, match="bfloat16"):
        frozen.forward(torch.ones(2, 32).bfloat16())


@pytest.mark.parametrize("rows", [1, 150])
def test_rowwise_operations_equal_torchs(kernels, threads, rows):
    norm = SimpleNamespace(weight=torch.randn(96), variance_epsilon=1e-5)
    x, dy, d_residual = torch.randn(3, rows, 96)
    both = torch.randn(rows, 192) * torch.logspace(-3, 2.3, 96).repeat(2)  # as far as exp overflows
    ours, theirs = (
        [
            way.normed(x, norm),
            way.norm_backward(x, norm, dy.clone(), d_residual),
            way.gated(both),
            way.gated_backward(both, dy.clone()),
        ]
        for way in (NativeRowwise(kernels), Rowwise())
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(9, 3, 64), (14, 2, 16), (2, 2, 48)])
def test_attention_over_a_random_tree_equals_torchs(kernels, threads, heads, key_heads, size):
    shape = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": size}
    model = tiny_model(TOKENIZER, "llama", hidden_size=16 * heads, **shape)
    tree, rng = Tree(), random.Random(0)
    for _ in range(30):
        tree.add(rng.choices(range(3), k=rng.randint(1, 12)))
    qkv = 2 * torch.randn(len(tree), (heads + 2 * key_heads) * size)
    dy = torch.randn(len(tree), heads * size)
    found = []
    for operations in (Operations(model, "fp32", kernels), Operations(model, "fp32", None)):
        cache, spans = Rows(), [(0, 37), (37, 38), (38, len(tree))]
        parts = [operations.over(tree, *span, cache).attend("", qkv[slice(*span)], 0.2) for span in spans]
        found.append(
            [torch.cat(parts), operations.over(tree, 0, len(tree), None).attend_backward(qkv, 0.2, dy)]
        )
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@torch.no_grad()
def test_a_tokens_hidden_state_is_the_same_to_the_bit_in_any_batch(threads, precision):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(TOKENIZER, "llama"), config)
    if not build.kernels_for(model, precision):
        pytest.skip("This processor has no bf16.")
    rng = random.Random(0)
    sequences = [rng.choices(range(3, 6), k=20) for _ in range(9)]
    found = []
    for batch in (sequences, sequences[-1:]):
        stack = TreeEngine(model, precision).stack()
        found.append(stack.hidden([stack.tree.add(sequence)[-1] for sequence in batch])[-1])
    assert torch.equal(*found)


def test_a_second_process_would_find_the_library_built(tmp_path):
    build.compiled("gcc", ["-march=haswell"], tmp_path)
    (built,) = tmp_path.iterdir()
    before = built.stat().st_ino
    build.compiled("gcc", ["-march=haswell"], tmp_path)
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == [before]


def test_no_compiler_is_no_fault_but_one_that_fails_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "none")
    with warnings.catch_warnings(action="error"):
        assert build.kernels_here.__wrapped__() is None
    broken = tmp_path / "cc"
    broken.write_text("#!/bin/sh\necho omp.h is missing >&2; exit 1")
    broken.chmod(0o755)
    monkeypatch.setenv("CC", str(broken))
    with pytest.warns(UserWarning, match=r"slower kernels.*omp\.h is missing"):
        assert build.kernels_here.__wrapped__() is None


def test_the_engine_says_which_kernels_it_has():
    assert TreeEngine(tiny_model(TOKENIZER, "llama")).computation == "shared prefixes, compiled kernels"
    assert (
        TreeEngine(tiny_model(TOKENIZER, "llama", head_dim=6), "bf16").computation
        == "shared prefixes, in bf16"
    )
    assert TreeEngine(tiny_model(TOKENIZER, "llama").bfloat16()).computation == "shared prefixes"
