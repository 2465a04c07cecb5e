"""A smaller copy of the weights is used only where it changes nothing."""

import pytest
import torch
from grpo_course.engine.fast.kernels import fits_fp16, kernel

WEIGHT = torch.randn(300, 37, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 1, 37)


@pytest.mark.parametrize("published_in", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 7, 130])
def test_a_product_with_weights_published_in_16_bits_is_as_exact_as_fp32(published_in, rows):
    weight = WEIGHT.to(published_in).float()
    assert fits_fp16(weight)
    if not (product := kernel(weight)):
        pytest.skip("FBGEMM needs an x86 processor.")
    x = 1e5 * torch.randn(37, rows, generator=torch.Generator().manual_seed(1)).T  # too large for fp16
    exact = x.double() @ weight.double().T
    assert (product(x) - exact).abs().max() < 1e-6 * exact.abs().max()


@pytest.mark.parametrize("odd_one", [1 + 2**-12, 2.0**17, float("nan")])
def test_one_weight_that_fp16_would_change_rules_the_copy_out(odd_one):
    weight = WEIGHT.bfloat16().float()
    weight[-1, -1] = odd_one
    assert kernel(weight) is None
