"""The weights that training changes: find them, copy them, and keep them with an optimiser's state."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

State = dict[str, Any]  # tensors and plain data. In a checkpoint, `log` holds a row for each step done.


def trainable(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def copy_weights(model: Any) -> dict[str, Tensor]:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in trainable(model).items()}


def set_weights(model: Any, weights: Mapping[str, Tensor]) -> None:
    for name, weight in weights.items():
        model.get_parameter(name).data.copy_(weight)


def capture(model: Any, **parts: Any) -> State:
    """The trainable weights, and the state of an optimiser, a schedule or a loss scaler."""
    return {"weights": copy_weights(model)} | {
        name: part.state_dict() for name, part in parts.items() if part
    }


def restore(state: State, model: Any, **parts: Any) -> None:
    set_weights(model, state["weights"])
    for name, part in parts.items():
        if part and state.get(name):  # a run may move from fp32 to fp16, and then has no scaler to restore
            part.load_state_dict(state[name])
