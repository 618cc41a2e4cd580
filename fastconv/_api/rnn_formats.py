"""Brings recurrent weights from the layouts of ONNX and Keras into PyTorch's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._api.inputs import as_array
from fastconv._core import checks
from fastconv._core.dtypes import Array
from fastconv._core.rnn import weight_key

Converted = tuple[dict[str, Array], dict[str, Any]]

# For each of our gates, its position in the other library. Tables are keyed by the number of gates.
ONNX_ORDER = {1: (0,), 3: (1, 0, 2), 4: (0, 2, 3, 1)}
ONNX_PEEPHOLE_ORDER = (0, 2, 1)
_KERAS_ORDER = {1: (0,), 3: (1, 0, 2), 4: (0, 1, 2, 3)}
ONNX_ACTIVATIONS = {1: ["tanh"], 3: ["sigmoid", "tanh"], 4: ["sigmoid", "tanh", "tanh"]}
_OUR_OPTIONS = ("merge", "method", "workers")


def _reordered(array: Array, order: Sequence[int]) -> Array:
    return array.reshape(len(order), -1)[list(order)].reshape(array.shape)


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    array = as_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape} but must have {shape}")
    return array


def _text(value: Any) -> Any:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be 0 or 1, got {value!r}")
    return bool(value)


def from_onnx(gates: int, w: Any, r: Any, b: Any, p: Any, attributes: dict[str, Any]) -> Converted:
    """The weights and the options of a layer that computes what an ONNX node does."""
    attributes = {name: value for name, value in attributes.items() if value is not None}
    ways = ("forward", "reverse", "bidirectional")
    direction = checks.choice("direction", _text(attributes.pop("direction", "forward")), ways)
    directions = 2 if direction == "bidirectional" else 1
    w, r = as_array("W", w), as_array("R", r)
    for name, array in (("W", w), ("R", r)):
        if array.ndim != 3 or len(array) != directions or array.size == 0:
            raise ValueError(
                f"{name} has shape {array.shape} but direction={direction!r} needs "
                f"({directions}, {gates} * hidden_size, {'inputs' if name == 'W' else 'hidden_size'})"
            )
    hidden = r.shape[2]
    if (stated := attributes.pop("hidden_size", hidden)) != hidden:
        raise ValueError(f"hidden_size is {stated!r} but R has shape {r.shape}")
    rows = gates * hidden
    arrays = {
        "weight_hh": _shaped("R", r, (directions, rows, hidden)),
        "weight_ih": _shaped("W", w, (directions, rows, w.shape[2])),
    }
    if b is not None:
        arrays["bias_ih"], arrays["bias_hh"] = np.hsplit(_shaped("B", b, (directions, 2 * rows)), 2)
    if p is not None:
        if gates != 4:
            raise ValueError("P holds peepholes, which only an LSTM has")
        arrays["weight_peephole"] = _shaped("P", p, (directions, 3 * hidden))
    orders = dict.fromkeys(arrays, ONNX_ORDER[gates]) | {"weight_peephole": ONNX_PEEPHOLE_ORDER}
    weights = {
        weight_key(kind, 0, way): _reordered(array[way], orders[kind])
        for way in range(directions)
        for kind, array in arrays.items()
    }
    return weights, {"reverse": direction == "reverse", **_onnx_options(gates, directions, attributes)}


def _onnx_options(gates: int, directions: int, attributes: dict[str, Any]) -> dict[str, Any]:
    options = {name: attributes.pop(name) for name in _OUR_OPTIONS if name in attributes}
    options["batch_first"] = _switch("layout", attributes.pop("layout", 0))
    if gates == 3:
        name = "linear_before_reset"
        options[name] = _switch(name, attributes.pop(name, 0))
    if gates == 4 and _switch("input_forget", attributes.pop("input_forget", 0)):
        raise ValueError("input_forget=1 is not supported: the input and forget gates are never coupled")

    usual = ONNX_ACTIVATIONS[gates]
    given = attributes.pop("activations", usual * directions)
    names = [str(_text(name)).lower() for name in ([given] if np.ndim(given) == 0 else given)]
    if gates == 1 and names and names[0] in ("relu", "sigmoid"):
        options["activation"], usual = names[0], names[:1]
    # ONNX's own default for an RNN lists two activations, whatever the direction.
    if names not in (usual * directions, usual * 2):
        allowed = "one of Tanh, Relu and Sigmoid" if gates == 1 else ", ".join(map(str.title, usual))
        raise ValueError(f"activations must be {allowed} for each direction alike, got {given!r}")

    for name, value in attributes.items():
        if name not in ("activation_alpha", "activation_beta") or np.size(value):
            raise ValueError(f"the attribute {name}={value!r} is not supported")
    return options


def from_keras(gates: int, given: Any, options: dict[str, Any]) -> Converted:
    """The weights and the options of a layer, from the list that a Keras layer's ``get_weights`` gives."""
    if not isinstance(given, list | tuple):
        raise TypeError(f"weights must be the list that get_weights() returns, got {type(given).__name__}")
    if len(given) not in (2, 3, 4, 6):
        raise ValueError(
            "weights must hold a kernel, a recurrent_kernel and perhaps a bias, for one direction or two; "
            f"got {len(given)} arrays"
        )
    count = len(given) if len(given) < 4 else len(given) // 2
    kernel, recurrent = as_array("kernel", given[0]), as_array("recurrent_kernel", given[1])
    for name, array in (("kernel", kernel), ("recurrent_kernel", recurrent)):
        if array.ndim != 2 or array.size == 0:
            raise ValueError(f"{name} must be a matrix that is not empty, got shape {array.shape}")
    hidden, options = len(recurrent), {"batch_first": True, **options}
    rows, has_gru_bias = gates * hidden, gates == 3 and count == 3
    has_two_biases = has_gru_bias and as_array("bias", given[2]).ndim == 2
    if has_gru_bias and options.setdefault("linear_before_reset", has_two_biases) != has_two_biases:
        raise ValueError(f"a bias of shape {np.shape(given[2])} means linear_before_reset={has_two_biases}")
    weights = {}
    for way in range(len(given) // count):
        own = given[way * count : (way + 1) * count]
        arrays = {
            "weight_hh": _shaped("recurrent_kernel", own[1], (hidden, rows)).T,
            "weight_ih": _shaped("kernel", own[0], (len(kernel), rows)).T,
        }
        if has_two_biases:
            arrays["bias_ih"], arrays["bias_hh"] = _shaped("bias", own[2], (2, rows))
        elif count == 3:
            arrays["bias_ih"] = _shaped("bias", own[2], (rows,))
        for kind, array in arrays.items():
            weights[weight_key(kind, 0, way)] = _reordered(array, _KERAS_ORDER[gates])
    return weights, options
