"""RNN, GRU and LSTM. With `clip`, or activations that the kernels lack, the time loop is a host step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastconv._api.nn.linear import matmul
from fastconv._api.rnn_formats import ONNX_ACTIVATIONS, ONNX_ORDER, ONNX_PEEPHOLE_ORDER
from fastconv._core.dtypes import Array
from fastconv._core.rnn import weight_key
from fastconv._graph.ops import shape
from fastconv._graph.ops.rnn import RnnOperands, RnnOptions, check_lengths, recur
from fastconv._graph.ops.rnn_weights import read_stack
from fastconv._graph.values import Value
from fastconv._onnx.nodes import Node
from fastconv._onnx.operators.arithmetic import binary, where
from fastconv._onnx.operators.table import operator
from fastconv._onnx.tensors import Context, Tensor, same_type, transposed, widened

#: For each of the kernels' gates, its place in ONNX. An LSTM's are i, f, g, o here and i, o, f, c there.
_GATES = {"RNN": ONNX_ORDER[1], "GRU": ONNX_ORDER[3], "LSTM": ONNX_ORDER[4]}
_USUAL = {op: ONNX_ACTIVATIONS[len(gates)] for op, gates in _GATES.items()}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
#: Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda alpha, x: np.where(x >= 0, x, alpha * x), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: np.where(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda alpha, beta, x: alpha * np.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda alpha, x: np.where(x >= 0, x, alpha * np.expm1(x)), (1,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
}


def _refuses(node: Node) -> str | None:
    attributes = node.attributes
    unknown = [name for name in attributes.get("activations", ()) if name.lower() not in _ACTIVATIONS]
    if attributes["direction"] not in _DIRECTIONS:
        return f"direction={attributes['direction']!r}"
    return f"activations {unknown}" if unknown else None


@operator(*_GATES, folds=False, refuses=_refuses)
def recurrent(c: Context, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor, **given: Any) -> Tensor:
    op, ways = c.node.op, _DIRECTIONS[given["direction"]]
    bias, lengths, h, cell, peepholes = (*optional, *(None,) * 5)[:5]
    dtype, is_batch_first = same_type(x, w, r, bias, h, cell, peepholes), bool(given.get("layout"))
    if not len(x.shape) == len(w.shape) == len(r.shape) == 3:
        raise ValueError(f"X, W and R must have 3 axes, got shapes {x.shape}, {w.shape} and {r.shape}")
    if is_batch_first:
        x, h, cell = (None if each is None else transposed(each, (1, 0, 2)) for each in (x, h, cell))
    (steps, batch, inputs), hidden = x.shape, int(given.get("hidden_size", r.shape[2]))
    rows, state = len(_GATES[op]) * hidden, (ways, batch, hidden)
    for name, tensor, sizes in (
        *(("W", w, (ways, rows, inputs)), ("R", r, (ways, rows, hidden)), ("B", bias, (ways, 2 * rows))),
        *(("initial_h", h, state), ("initial_c", cell, state), ("P", peepholes, (ways, 3 * hidden))),
        ("sequence_lens", lengths, (batch,)),
    ):
        if tensor is not None and tuple(tensor.shape) != sizes:
            raise ValueError(f"{name} has shape {tensor.shape} but must have {sizes}")
    usual = _USUAL[op] * ways
    names = [name.lower() for name in given.get("activations") or usual]
    if len(names) != len(usual) and not (op == "RNN" and len(names) == 2):  # as an RNN's default has
        raise ValueError(f"activations must have {len(usual)} names, got {given['activations']}")
    names, count = names[: len(usual)], 1 + (op == "LSTM")
    has_kernel = names == usual or (op == "RNN" and names in (["relu"] * ways, ["sigmoid"] * ways))
    if has_kernel and "clip" not in given:
        kind = {"RNN": names[0], "LSTM": "lstm"}.get(
            op, "gru" if given.get("linear_before_reset") else "gru_reset_first"
        )
        weights = _kernel_weights(c, w, r, bias, peepholes, bool(given.get("input_forget")))
        stack = read_stack(kind, weights, "", given["direction"] == "reverse", "concat")
        operands = RnnOperands(c.value(x), c.optional(h), c.optional(cell), None, c.optional(lengths))
        y, *states = recur(c.graph, stack, RnnOptions(workers=c.workers), operands)
        y = transposed(c.reshaped(y, (steps, batch, ways, hidden)), (0, 2, 1, 3))
    else:
        function = partial(_time_loop, op, _activations(names, given), given, c.workers)
        specs = [((steps, ways, batch, hidden), dtype)] + [(state, dtype)] * count
        y, *states = c.host(function, [x, w, r, bias, lengths, h, cell, peepholes], *specs)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros, whatever it started from
        is_empty = c.reshaped(binary(c, "equal", lengths, 0), (batch, 1))
        states = [where(c, is_empty, np.zeros((), dtype), part) for part in states]
    if is_batch_first:
        return transposed(y, (2, 0, 1, 3)), *(transposed(part, (1, 0, 2)) for part in states)
    return y, *states


def _kernel_weights(
    c: Context, w: Tensor, r: Tensor, bias: Tensor, peepholes: Tensor, is_coupled: bool
) -> dict[str, Any]:
    """Under PyTorch's names. A forget gate coupled to the input gate has that gate's weights, negated."""
    weights, gates = {}, _GATES[c.node.op]
    for kind, tensor, order, half in (
        *(("weight_ih", w, gates, None), ("weight_hh", r, gates, None)),
        *(
            ("bias_ih", bias, gates, 0),
            ("bias_hh", bias, gates, 1),
            ("weight_peephole", peepholes, ONNX_PEEPHOLE_ORDER, None),
        ),
    ):
        for way in range(0 if tensor is None else int(tensor.shape[0])):
            own = shape.sliced(c.value(tensor), way)
            own = own if half is None else own.sliced(0, half * own.shape[0] // 2, own.shape[0] // 2)
            weights[weight_key(kind, 0, way)] = _reordered(c, own, order, is_coupled)
    return weights


def _reordered(c: Context, value: Value, order: Sequence[int], is_coupled: bool) -> Tensor:
    """Constants are reordered once."""
    kept, key = value.memory.converted, (order, is_coupled, value.is_constant and value.identity)
    if len(order) == 1 or (value.is_constant and key in kept):
        return kept.get(key, value)
    whole, size = value.array if value.is_constant else value, value.shape[0] // len(order)
    gates = [c.sliced(whole, [slice(i * size, (i + 1) * size)]) for i in order]
    if value.is_constant:
        gates[1] = -gates[0] if is_coupled else gates[1]
        return kept.setdefault(key, Value.of(np.concatenate(gates)))
    gates[1] = binary(c, "multiply", gates[0], -1) if is_coupled else gates[1]
    return c.joined(gates, 0)


def _activations(names: Sequence[str], given: dict[str, Any]) -> list[Callable[..., Any]]:
    """Those that take an alpha or a beta use up the lists in order."""
    lists = [iter(given.get(key) or ()) for key in ("activation_alpha", "activation_beta")]
    return [
        partial(function, *map(next, lists, defaults))
        for function, defaults in map(_ACTIVATIONS.__getitem__, names)
    ]


def _time_loop(
    op: str, functions: Sequence[Callable[..., Any]], given: dict[str, Any], workers: Any, *arrays: Any
) -> tuple[Array, ...]:
    """ONNX's equations, with time first."""
    real, lengths = widened(arrays[0].dtype), arrays[4]
    reals: list[Any] = [a if a is None else a.astype(real, copy=False) for a in arrays]
    x, w, r, bias, _, first_h, first_c, peepholes = reals
    (steps, batch, _), (ways, rows, hidden), limit = x.shape, r.shape, given.get("clip", np.inf)
    lengths = np.full(batch, steps) if lengths is None else lengths
    check_lengths(lengths, steps)
    y = np.zeros((steps, ways, batch, hidden), real)
    hs, cs = (np.zeros((ways, batch, hidden), real) if a is None else a.copy() for a in (first_h, first_c))
    product = partial(matmul, workers=workers)

    def bounded(z: Array) -> Any:
        return np.clip(z, -limit, limit)

    for way in range(ways):
        f, g, last = [*functions[way * len(_USUAL[op]) :], None, None][:3]
        assert f is not None
        x_bias, h_bias = np.zeros((2, rows), real) if bias is None else bias[way].reshape(2, rows)
        p = np.zeros((3, hidden), real) if peepholes is None else peepholes[way].reshape(3, hidden)
        from_x, h, cell = product(x, w[way].T) + x_bias, hs[way], cs[way]
        for t in range(steps)[:: -1 if way or given["direction"] == "reverse" else 1]:
            a, b = from_x[t], product(h, r[way].T) + h_bias
            is_live = (t < lengths)[:, None]
            if op == "RNN":
                new = f(bounded(a + b))
            elif op == "GRU":
                assert g is not None
                update, reset = np.hsplit(f(bounded((a + b)[:, : 2 * hidden])), 2)
                late = slice(2 * hidden, None)
                if given.get("linear_before_reset"):
                    from_h = reset * b[:, late]
                else:
                    from_h = product(reset * h, r[way, late].T) + h_bias[late]
                new = (1 - update) * g(bounded(a[:, late] + from_h)) + update * h
            else:
                assert g is not None
                assert last is not None
                i, o, forget, candidate = np.hsplit(a + b, 4)
                i = f(bounded(i + p[0] * cell))
                forget = 1 - i if given.get("input_forget") else f(bounded(forget + p[2] * cell))
                np.copyto(cell, forget * cell + i * g(bounded(candidate)), where=is_live)
                new = f(bounded(o + p[1] * cell)) * last(cell)
            np.copyto(h, new, where=is_live)
            np.copyto(y[t, way], new, where=is_live)
    return y, hs, cs
