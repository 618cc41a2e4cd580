"""The recurrent functions: `rnn`, `lstm` and `gru`."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from fastconv._api.dispatch import Request, described_by, vjp_of
from fastconv._api.inputs import Array, as_array
from fastconv._api.rnn_call import Call, Options, as_attention, as_states
from fastconv._api.rnn_gradients import Gradients
from fastconv._api.rnn_weights import has_rows, read_stack, selected, with_rows
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._core.cells import CELLS
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import circumstances

LstmState = tuple[ArrayLike | None, ArrayLike | None]

_ACTIVATIONS = [name for name, cell in CELLS.items() if cell.function == "rnn"]


def plain_cell(activation: object) -> str:
    return checks.choice("activation", activation, _ACTIVATIONS)


def gru_cell(linear_before_reset: object) -> str:
    return "gru" if checks.flag("linear_before_reset", linear_before_reset) else "gru_reset_first"


class _Known:
    """What is kept of a call for the next one like it. It holds no array."""

    def __init__(self, call: Call, arrays: dict[str, Array]) -> None:
        self.call = call
        self.converts = not all(has_rows(array, call.dtype) for array in arrays.values())

    @cached_property
    def gradients(self) -> Gradients:
        return Gradients(self.call)


_known: BoundedCache[Hashable, _Known] = BoundedCache(256)


class _Arguments:
    """The checked arguments of any recurrent function."""

    def __init__(
        self,
        cell: str,
        x: Any,
        weights: Any,
        state: Any,
        attention: Any,
        lengths: Any,
        prefix: str,
        options: Options,
    ) -> None:
        self.x, self.arrays, self.lengths = as_array("x", x), selected(weights, prefix), lengths
        self.has_state, self.states = state is not None, as_states("state", state, CELLS[cell].has_memory)
        self.attention, ragged = as_attention(attention), lengths is not None
        mark = fingerprint(self.x, self.states, self.attention, *options, *self.arrays.values())
        key = (mark, cell, prefix, ragged, tuple(self.arrays), circumstances())
        known = _known.get(key)
        if known is None:
            stack = read_stack(cell, self.arrays, prefix, options.reverse, options.merge)
            known = _Known(Call(stack, options, self.x, self.states, self.attention, ragged), self.arrays)
            if mark is not None:
                _known.keep(key, known)
        self.known, self.call = known, known.call

    def _slots(self) -> Any:
        arrays = self.arrays
        if self.known.converts:
            arrays = {key: with_rows(array, self.call.dtype) for key, array in arrays.items()}
        return self.call.stack.slots(arrays)

    @property
    def request(self) -> Request:
        self.call.ranks(self.lengths)
        return self.call.request

    def run(self) -> tuple[Array, Any]:
        ranks = None if self.lengths is None else self.call.ranks(self.lengths)
        return self.call.run(self._slots(), self.x, self.states, self.attention, ranks)

    def vjp(self) -> tuple[Any, Callable[..., Any]]:
        arguments = (self.x, self.has_state, self.states, self.attention, self.lengths)
        return self.known.gradients.record(self._slots(), *arguments)


def _shared(lengths: Any = None, prefix: str = "", **options: Any) -> tuple[Any, str, Options]:
    return lengths, prefix, Options(**options)


def _of_rnn(
    x: Any, weights: Any, state: Any = None, *, activation: Any = "tanh", **options: Any
) -> _Arguments:
    return _Arguments(plain_cell(activation), x, weights, state, None, *_shared(**options))


def _of_lstm(x: Any, weights: Any, state: Any = None, **options: Any) -> _Arguments:
    return _Arguments("lstm", x, weights, state, None, *_shared(**options))


def _of_gru(
    x: Any,
    weights: Any,
    state: Any = None,
    attention: Any = None,
    *,
    linear_before_reset: Any = True,
    **options: Any,
) -> _Arguments:
    return _Arguments(gru_cell(linear_before_reset), x, weights, state, attention, *_shared(**options))


def rnn(
    x: ArrayLike,
    weights: Mapping[str, Any],
    state: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """Run a plain recurrent network: ``h' = activation(W x + U h + b)``.

    Parameters
    ----------
    x, weights, lengths, batch_first, reverse, merge, prefix, method, workers
        As in `lstm`. The weights have one gate, and neither projection nor peepholes.
    state : array_like, optional
        The initial `h`, ``(layers * directions, N, hidden)``. The default is zeros.
    activation : {"tanh", "relu", "sigmoid"}

    Returns
    -------
    y : ndarray
        The last layer's `h` at each step, laid out as `x` is.
    h : ndarray
        The state after each sample's last step.

    Examples
    --------
    >>> import fastconv as fc
    >>> weights = {"weight_ih": [[1.0]], "weight_hh": [[2.0]]}
    >>> y, h = fc.rnn([[1.0], [1.0], [1.0]], weights, activation="relu")
    >>> y.ravel()
    array([1., 3., 7.])
    """
    options = Options(batch_first, reverse, merge, method, workers)
    return _Arguments(plain_cell(activation), x, weights, state, None, lengths, prefix, options).run()


def lstm(
    x: ArrayLike,
    weights: Mapping[str, Any],
    state: LstmState | None = None,
    *,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """Run a long short-term memory network.

    Parameters
    ----------
    x : array_like
        ``(T, N, inputs)``; ``(N, T, inputs)`` with `batch_first`; or ``(T, inputs)``.
    weights : mapping
        Arrays under PyTorch's names, with the gates in the order i, f, g, o: ``weight_ih_l0`` and
        ``weight_hh_l0``, and optionally ``bias_ih_l0``, ``bias_hh_l0``, ``weight_hr_l0`` (a projection
        of `h`) and ``weight_peephole_l0`` (i, f, o). The keys give the number of layers, and keys that
        end in ``_reverse`` make the network bidirectional. A single layer may drop ``_l0``.
    state : pair of array_like, optional
        The initial ``(h, c)``, each ``(layers * directions, N, size)``, less ``N`` where `x` has none.
        The default is zeros.
    lengths : array_like of int, optional
        The steps of each sample, from 0 to ``T``. Later steps are not read, and are zero in `y`.
    batch_first : bool
        Whether the samples are the first axis of `x` and `y`. The state is not affected.
    reverse : bool
        Run a network of one direction from each sample's last step to its first.
    merge : {"concat", "sum"}
        How two directions are joined after every layer.
    prefix : str
        Only keys that start with it are read.
    method : {"auto", "direct", "rnn_merged", "rnn_fused"}
        The solver.
    workers : int, optional
        Threads; negative counts back from all usable CPUs. The result does not depend on it.

    Returns
    -------
    y : ndarray
        The last layer's `h` at each step, laid out as `x` is, in the common type of `x` and the matrices.
    (h, c) : pair of ndarray
        The state after each sample's last step.

    Notes
    -----
    Each call packs the weights anew, which can take longer than a few steps do. `LSTM` packs them once.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> weights = {"weight_ih_l0": np.ones((4 * 8, 3)), "weight_hh_l0": np.ones((4 * 8, 8))}
    >>> y, (h, c) = fc.lstm(np.ones((5, 2, 3)), weights, lengths=[5, 2])
    >>> y.shape, h.shape
    ((5, 2, 8), (1, 2, 8))
    """
    options = Options(batch_first, reverse, merge, method, workers)
    return _Arguments("lstm", x, weights, state, None, lengths, prefix, options).run()


def gru(
    x: ArrayLike,
    weights: Mapping[str, Any],
    state: ArrayLike | None = None,
    attention: ArrayLike | None = None,
    *,
    linear_before_reset: bool = True,
    lengths: ArrayLike | None = None,
    batch_first: bool = False,
    reverse: bool = False,
    merge: str = "concat",
    prefix: str = "",
    method: str = "auto",
    workers: int | None = None,
) -> tuple[Array, Array]:
    """Run a network of gated recurrent units, with attention if it is given (AUGRU).

    Parameters
    ----------
    x, weights, lengths, batch_first, reverse, merge, prefix, method, workers
        As in `lstm`. The gates are in the order r, z, n, and there are neither projection nor peepholes.
    state : array_like, optional
        The initial `h`, ``(layers * directions, N, hidden)``. The default is zeros.
    attention : array_like, optional
        Shaped as `x` less its last axis. In every layer the update gate becomes ``(1 - attention) * z``.
    linear_before_reset : bool
        True applies the reset gate after the state product, as PyTorch does. False applies it to `h`
        first, which is ONNX's default.

    Returns
    -------
    y : ndarray
        The last layer's `h` at each step, laid out as `x` is.
    h : ndarray
        The state after each sample's last step.

    Examples
    --------
    >>> import fastconv as fc
    >>> weights = {"weight_ih": [[0.0]] * 3, "weight_hh": [[0.0]] * 3}
    >>> y, h = fc.gru([[1.0], [1.0]], weights, [[8.0]])
    >>> y.ravel()
    array([4., 2.])
    """
    options = Options(batch_first, reverse, merge, method, workers)
    return _Arguments(
        gru_cell(linear_before_reset), x, weights, state, attention, lengths, prefix, options
    ).run()


def _register(function: Callable[..., Any], check: Callable[..., _Arguments]) -> None:
    described_by(check)(function)
    vjp_of(function)(lambda *args, **options: check(*args, **options).vjp())


_register(rnn, _of_rnn)
_register(lstm, _of_lstm)
_register(gru, _of_gru)
