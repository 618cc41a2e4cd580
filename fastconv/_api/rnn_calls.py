"""Converts the arguments of the recurrent functions and layers, and runs their programs."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from fastconv._api.inputs import as_array, as_operand, as_weight
from fastconv._core import checks
from fastconv._core.cells import CELLS
from fastconv._core.dtypes import FLOAT32, Array
from fastconv._core.quantized import LEAST_SCALE, Quantized, checked_scale
from fastconv._core.rnn import RnnProblem
from fastconv._core.sizes import peek
from fastconv._graph.graph import Graph, main_node
from fastconv._graph.ops.quantized import SAFE_TERMS
from fastconv._graph.ops.rnn import RnnOperands, RnnOptions, check_lengths, recur
from fastconv._graph.ops.rnn_weights import KEY, read_stack
from fastconv._graph.values import Value
from fastconv._kernels.calls.cache import Compiled
from fastconv._planner.cache import DryRun, compiled

_ACTIVATIONS = [name for name, cell in CELLS.items() if cell.function == "rnn"]
_NO_OPTIONS: dict[str, Any] = {}


def plain_cell(activation: object) -> str:
    return checks.choice("activation", activation, _ACTIVATIONS)


def gru_cell(linear_before_reset: object) -> str:
    return "gru" if checks.flag("linear_before_reset", linear_before_reset) else "gru_reset_first"


def selected(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The arrays whose keys start with `prefix`. No others are read."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    if not hasattr(weights, "keys"):
        raise TypeError(
            "weights must be a mapping with keys such as 'weight_ih_l0' and 'weight_hh_l0', "
            f"got {type(weights).__name__}; for a PyTorch module, pass its state_dict()"
        )
    arrays, has_integers = dict[str, Any](), False
    for key in weights.keys():  # noqa: SIM118
        if not isinstance(key, str):
            raise ValueError(f"weights has an unknown key {key!r}; keys must be strings")
        if key.startswith(prefix):
            value, key = weights[key], str(key)
            if isinstance(value, Quantized):
                arrays[key], has_integers = value._with(as_array(key, value.values)), True
                continue
            try:
                arrays[key] = as_array(key, value)
            except TypeError:
                if re.fullmatch(KEY, key[len(prefix) :]):
                    raise
                arrays[key] = np.empty(0)  # `read_stack` refuses the key, which says more than its type does
    return _all_or_no_integers(arrays) if has_integers else arrays


def _all_or_no_integers(arrays: dict[str, Any]) -> dict[str, Any]:
    """Matrices stay `Quantized` if all of them are, and no sum can wrap. All else is read as real values."""
    matrices = {key: array for key, array in arrays.items() if array.ndim == 2}
    for key, matrix in matrices.items():
        if isinstance(matrix, Quantized) and matrix.axis:
            raise ValueError(f"{key} has its scales along axis 1, but must have one, or one per row: axis=0")
    kept = all(isinstance(m, Quantized) and m.shape[1] <= SAFE_TERMS for m in matrices.values())
    return {
        key: array.dequantize() if isinstance(array, Quantized) and not (kept and key in matrices) else array
        for key, array in arrays.items()
    }


def as_states(name: str, state: Any, is_pair: bool) -> tuple[Array | None, Array | None]:
    """`h` and, in an LSTM, `c`. None stands for zeros."""
    if state is None or not is_pair:
        return None if state is None else as_array(name, state), None
    if not isinstance(state, (tuple, list)):
        raise TypeError(f"{name} of an LSTM must be a pair (h, c), got {type(state).__name__}")
    if len(state) != 2:
        raise ValueError(f"{name} of an LSTM must be a pair (h, c), got {len(state)} items")
    h, c = state
    return None if h is None else as_array(name, h), None if c is None else as_array(name, c)


def as_operands(is_pair: bool, x: Any, state: Any, attention: Any, lengths: Any) -> tuple[Any, ...]:
    """The first five `RnnOperands`."""
    return (
        as_array("x", x),
        *as_states("state", state, is_pair),
        None if attention is None else as_array("attention", attention),
        None if lengths is None else as_array("lengths", lengths),
    )


def _as_bytes(name: str, value: Quantized) -> Any:
    if value.axis is not None:
        raise ValueError(
            f"{name} must have one scale and zero point, but has one per index of axis {value.axis}"
        )
    return as_operand(name, value._with(as_array(name, value.values)))


def run_forward(
    run: Callable[[tuple[Any, ...]], Any], is_pair: bool, x: Any, state: Any, attention: Any, lengths: Any
) -> tuple[Any, Any]:
    """`run` gets the operands. x and h may be `Quantized`; y and the last h are then as h is."""
    h, *rest = state if is_pair and isinstance(state, (tuple, list)) and state else (state,)
    given = {i: own for i, own in enumerate((x, h)) if isinstance(own, Quantized)}
    if 1 in given:
        checked_scale(h.scale, LEAST_SCALE)
        state = h.values if state is h else (h.values, *rest)
    operands = list(as_operands(is_pair, x.values if 0 in given else x, state, attention, lengths))
    for i, own in given.items():
        operands[i] = _as_bytes("state" if i else "x", own)
    results = run(tuple(operands))
    if 1 in given:
        results = h._with(results[0]), h._with(results[1]), *results[2:]
    return (results[0], results[1:]) if is_pair else results


def run_checked(function: Compiled, arguments: tuple[Any, ...], lengths: Array | None, options: Any) -> Any:
    """A program checks the values of `lengths`. A dry run has none, so they are checked here."""
    try:
        return function.run(arguments, None, options)
    except DryRun as run:
        if lengths is not None:
            check_lengths(lengths, peek(cast(RnnProblem, main_node(run.graph).problem).steps))
        raise


def run_stack(
    function: Compiled, is_pair: bool, x: Any, state: Any, attention: Any = None, lengths: Any = None
) -> tuple[Array, Any]:
    """A stream of float32 steps needs no conversion, which would take as long as a small step does."""
    h, c = state if is_pair and type(state) is tuple and len(state) == 2 else (state, None if is_pair else x)
    if (
        type(x) is type(h) is type(c) is np.ndarray
        and x.dtype is h.dtype is c.dtype is FLOAT32
        and attention is lengths is None
    ):
        results = function.run((x, h, c if is_pair else None, None, None), None, _NO_OPTIONS)
        return (results[0], results[1:]) if is_pair else results
    return run_forward(
        lambda own: run_checked(function, own, own[4], _NO_OPTIONS), is_pair, x, state, attention, lengths
    )


def build(
    graph: Graph, operands: Any, keys: Any, weights: Any, form: Any, options: Any, backward: bool = False
) -> Sequence[Value]:
    cell, prefix, reverse, merge = form
    stack = read_stack(cell, dict(zip(keys, weights, strict=True)), prefix, reverse, merge)
    return recur(graph, stack, RnnOptions(*options)._replace(backward=backward), RnnOperands(*operands))


forward = compiled(build)


def call(
    cell: str, x: Any, weights: Any, state: Any, attention: Any, lengths: Any, *given: Any
) -> tuple[Array, Any]:
    batch_first, reverse, merge, prefix, method, workers = given
    is_pair, arrays = CELLS[cell].has_memory, selected(weights, prefix)
    options = {"form": (cell, prefix, reverse, merge), "options": (batch_first, method, workers)}
    named = [*arrays], [*map(as_weight, arrays.values())]
    return run_forward(
        lambda own: run_checked(forward, (own, *named), own[4], options),
        is_pair,
        x,
        state,
        attention,
        lengths,
    )
