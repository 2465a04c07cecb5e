import pytest
import torch
from grpo_course.engine.logprobs import look_up


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("shape", [(1, 3), (300, 12), (11, 5000)])
def test_values_and_gradient_equal_autograds(shape, temperature):
    torch.manual_seed(0)
    logits = torch.randn(shape, requires_grad=True)
    barred = torch.arange(shape[1]) == 0
    # Some cells are asked for twice, and some rows not at all.
    rows = torch.randint((shape[0] + 1) // 2, (20,)).repeat(2)
    columns = torch.randint(1, shape[1], (20,)).repeat(2)
    weights = torch.randn(40)

    table = (logits.masked_fill(barred, -torch.inf) / temperature).log_softmax(-1)
    (expected,) = torch.autograd.grad(table[rows, columns] @ weights, logits)
    found, entropy = look_up(logits.masked_fill(barred, -torch.inf), temperature, rows, columns)

    torch.testing.assert_close(found, table[rows, columns])
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=table).entropy())
    torch.testing.assert_close(torch.autograd.grad(found @ weights, logits)[0], expected)
    assert not entropy.requires_grad


def test_a_second_backward_pass_is_refused():
    found, _ = look_up(2 * torch.randn(2, 3, requires_grad=True), 1.0, torch.tensor([0]), torch.tensor([1]))
    found.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()
