"""The prepared recurrent layers: `RNN`, `LSTM` and `GRU`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Generic, Self, TypeVar

from numpy.typing import ArrayLike

from fastconv._api import rnn_formats, stored
from fastconv._api.explain import Prepared
from fastconv._api.inputs import as_weight
from fastconv._api.rnn import LstmState
from fastconv._api.rnn_calls import gru_cell, plain_cell, run_stack, selected
from fastconv._api.stored import FixedWeights, check_pickle_format, frozen
from fastconv._core import checks
from fastconv._core.dtypes import Array
from fastconv._graph.graph import Graph
from fastconv._graph.ops.rnn import RnnOperands, RnnOptions, recur
from fastconv._graph.ops.rnn_weights import Stack, read_stack
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled
from fastconv._solvers.registry import checked_method

Given = TypeVar("Given")
State = TypeVar("State")
_OPTIONS = ("batch_first", "reverse", "merge", "method", "workers")


def _build(stack: Stack, options: RnnOptions, graph: Graph, *operands: Any) -> Sequence[Value]:
    return recur(graph, stack, options, RnnOperands(*operands))


class _Recurrent(Prepared, Generic[Given, State]):
    """A copy of a network's weights. Its programs, for sequences and for steps, share their packs."""

    __slots__ = ("_is_pair", "_network", "_options", "_sequences", "_steps", "_weights")
    _gates: int

    def _prepare(self, cell: str, weights: Mapping[str, Any], prefix: str, *options: Any) -> None:
        batch_first, reverse, merge, method, workers = options
        owned = {key: frozen(array) for key, array in selected(weights, prefix).items()}
        constants = {key: stored.as_constants(as_weight(w)) for key, w in owned.items()}
        stack = read_stack(cell, constants, prefix, reverse, merge)
        own = RnnOptions(checks.flag("batch_first", batch_first), checked_method("rnn", method), workers)
        checks.worker_count(workers)
        self._weights = {key[len(prefix) :]: array for key, array in owned.items()}
        self._options = dict(zip(_OPTIONS, options, strict=True))
        self._network, self._is_pair = stack.network, stack.network.traits.has_memory
        self._sequences = compiled(partial(_build, stack, own))
        self._steps = compiled(partial(_build, stack, own._replace(is_step=True)))

    @property
    def weights(self) -> dict[str, Array | Any]:
        """The layer's weights under PyTorch's names, less any prefix. They are read-only."""
        return FixedWeights({key: frozen(array, copy=False) for key, array in self._weights.items()})

    @classmethod
    def from_onnx(
        cls,
        W: ArrayLike,
        R: ArrayLike,
        B: ArrayLike | None = None,
        P: ArrayLike | None = None,
        **attributes: Any,
    ) -> Self:
        """Make the layer that an ONNX node of the same name describes.

        Parameters
        ----------
        W, R, B, P : array_like
            The node's inputs of these names.
        **attributes
            The node's attributes, with ONNX's defaults; also `merge`, `method` and `workers`. One that
            cannot be honoured, such as ``clip``, raises `ValueError`.

        Notes
        -----
        The layer takes and returns this library's shapes: directions are joined on the last axis of `y`,
        and ``layout=1`` sets `batch_first`, which does not apply to the state.
        """
        weights, options = rnn_formats.from_onnx(cls._gates, W, R, B, P, attributes)
        return cls(weights, **options)  # type: ignore[call-arg]

    @classmethod
    def from_keras(cls, weights: Sequence[ArrayLike], **options: Any) -> Self:
        """Make a batch-first layer from the weights of a Keras layer, bidirectional or not.

        Parameters
        ----------
        weights : list of array_like
            What the Keras layer's ``get_weights()`` returns.
        **options
            This class's own. A GRU's `linear_before_reset` follows from the shape of its bias.

        Notes
        -----
        Weights say nothing of activations, so Keras's defaults are assumed.
        """
        converted, options = rnn_formats.from_keras(cls._gates, weights, options)
        return cls(converted, **options)  # type: ignore[call-arg]

    def __call__(
        self, x: ArrayLike, state: Given | None = None, lengths: ArrayLike | None = None
    ) -> tuple[Array, State]:
        """Run whole sequences.

        Parameters
        ----------
        x, state, lengths
            As for the function: `rnn` or `lstm`.

        Returns
        -------
        y, state
            As for the function.
        """
        return run_stack(self._sequences, self._is_pair, x, state, None, lengths)

    def step(self, x: ArrayLike, state: Given | None = None) -> tuple[Array, State]:
        """Run one step.

        Parameters
        ----------
        x : array_like
            ``(N, inputs)`` or ``(inputs,)``.
        state : optional
            What the last call returned. The default is zeros.

        Returns
        -------
        y : ndarray
            The last layer's output, laid out as `x` is.
        state
            For the next call.
        """
        return run_stack(self._steps, self._is_pair, x, state)

    def __getstate__(self) -> dict[str, Any]:
        fields = {"cell": self._network.cell, "weights": self._weights, "options": self._options}
        return stored.state_of(self, _Recurrent, **fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format(type(self).__name__, state.get("format"))
        self._prepare(state["cell"], state["weights"], "", *(state["options"][name] for name in _OPTIONS))
        stored.restore_attributes(self, state)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._network._asdict().items())
        return f"<fastconv.{type(self).__name__}: {fields}>"


class RNN(_Recurrent[ArrayLike, Array]):
    """A plain recurrent network whose weights are packed once.

    It owns a copy of its weights, can be pickled, and can be shared between threads.

    Parameters
    ----------
    weights, activation, batch_first, reverse, merge, prefix, method, workers
        As for `rnn`.

    Examples
    --------
    >>> import fastconv as fc
    >>> layer = fc.RNN({"weight_ih": [[1.0]], "weight_hh": [[2.0]]}, activation="relu")
    >>> y, h = layer([[1.0], [1.0]])
    >>> layer.step([1.0], h)
    (array([7.]), array([[7.]]))
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ()
    _gates = 1

    def __init__(
        self,
        weights: Mapping[str, Any],
        *,
        activation: str = "tanh",
        batch_first: bool = False,
        reverse: bool = False,
        merge: str = "concat",
        prefix: str = "",
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        self._prepare(plain_cell(activation), weights, prefix, batch_first, reverse, merge, method, workers)


class LSTM(_Recurrent[LstmState, tuple[Array, Array]]):
    """A long short-term memory network whose weights are packed once.

    It owns a copy of its weights, can be pickled, and can be shared between threads.

    Parameters
    ----------
    weights, batch_first, reverse, merge, prefix, method, workers
        As for `lstm`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> layer = fc.LSTM({"weight_ih": np.ones((4 * 8, 3)), "weight_hh": np.ones((4 * 8, 8))})
    >>> state = None
    >>> for frame in np.ones((5, 2, 3)):
    ...     y, state = layer.step(frame, state)
    >>> y.shape, state[0].shape
    ((2, 8), (1, 2, 8))
    """

    __module__ = "fastconv"
    __slots__ = ()
    _gates = 4

    def __init__(
        self,
        weights: Mapping[str, Any],
        *,
        batch_first: bool = False,
        reverse: bool = False,
        merge: str = "concat",
        prefix: str = "",
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        self._prepare("lstm", weights, prefix, batch_first, reverse, merge, method, workers)


class GRU(_Recurrent[ArrayLike, Array]):
    """A network of gated recurrent units whose weights are packed once.

    It owns a copy of its weights, can be pickled, and can be shared between threads.

    Parameters
    ----------
    weights, linear_before_reset, batch_first, reverse, merge, prefix, method, workers
        As for `gru`.

    Examples
    --------
    >>> import fastconv as fc
    >>> layer = fc.GRU({"weight_ih": [[0.0]] * 3, "weight_hh": [[0.0]] * 3})
    >>> y, h = layer([[1.0], [1.0]], [[8.0]], attention=[0.0, 0.5])
    >>> y.ravel()
    array([4., 1.])
    """

    __module__ = "fastconv"
    __slots__ = ()
    _gates = 3

    def __init__(
        self,
        weights: Mapping[str, Any],
        *,
        linear_before_reset: bool = True,
        batch_first: bool = False,
        reverse: bool = False,
        merge: str = "concat",
        prefix: str = "",
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        cell = gru_cell(linear_before_reset)
        self._prepare(cell, weights, prefix, batch_first, reverse, merge, method, workers)

    def __call__(
        self,
        x: ArrayLike,
        state: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        attention: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """Run whole sequences.

        Parameters
        ----------
        x, state, lengths, attention
            As for `gru`.

        Returns
        -------
        y, h : ndarray
            As for `gru`.
        """
        return run_stack(self._sequences, False, x, state, attention, lengths)

    def step(
        self, x: ArrayLike, state: ArrayLike | None = None, attention: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Run one step.

        Parameters
        ----------
        x, state
            As for `RNN.step`, which also describes the results.
        attention : array_like, optional
            Shaped as `x` less its last axis.
        """
        return run_stack(self._steps, False, x, state, attention)
