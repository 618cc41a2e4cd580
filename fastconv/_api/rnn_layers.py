"""The prepared recurrent layers: `RNN`, `LSTM` and `GRU`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from numpy.typing import ArrayLike

from fastconv._api import rnn_formats
from fastconv._api.dispatch import Request
from fastconv._api.inputs import Array, as_array
from fastconv._api.rnn import LstmState, gru_cell, plain_cell
from fastconv._api.rnn_call import Call, Options, as_attention, as_states
from fastconv._api.rnn_weights import read_stack, selected, with_rows
from fastconv._api.stored import (
    PICKLE_FORMAT,
    FixedWeights,
    check_pickle_format,
    frozen,
    own_attributes,
    restore_attributes,
)
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._planner import checked_method, circumstances

Given = TypeVar("Given")
State = TypeVar("State")


class _Recurrent(Generic[Given, State]):
    """A copy of a network's weights, with bounded caches of their packs and of the calls seen."""

    __slots__ = ("__weakref__", "_calls", "_is_pair", "_options", "_packs", "_recent", "_stack", "_weights")
    _gates: int

    def _prepare(self, cell: str, weights: Mapping[str, Any], prefix: str, options: Options) -> None:
        arrays = selected(weights, prefix)
        stack = read_stack(cell, arrays, prefix, options.reverse, options.merge)
        checks.flag("batch_first", options.batch_first)
        checked_method("rnn", options.method)
        checks.worker_count(options.workers)
        self._stack = stack._replace(places={key[len(prefix) :]: at for key, at in stack.places.items()})
        self._weights = {key[len(prefix) :]: frozen(array) for key, array in arrays.items()}
        self._options, self._is_pair = options, stack.network.traits.has_memory
        self._calls: BoundedCache[Hashable, Call] = BoundedCache(64)
        self._packs: BoundedCache[str, list[Array]] = BoundedCache(6)
        # Of sequences and of steps: the last call, its circumstances, and its shortcut once it has recurred.
        self._recent: list[tuple[Call | None, Hashable, Any]] = [(None, None, None)] * 2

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
        return self._run(x, state, None, lengths, False)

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
        return self._run(x, state, None, None, True)

    def _run(self, x: Any, state: Any, attention: Any, lengths: Any, is_step: bool) -> tuple[Array, Any]:
        now = circumstances()
        last_call, then, shortcut = self._recent[is_step]
        if shortcut is not None and attention is None and lengths is None and now == then:
            result: tuple[Array, Any] = shortcut(x, state)
            if result is not None:
                return result
        x, states = as_array("x", x), as_states("state", state, self._is_pair)
        if attention is not None:
            attention = as_attention(attention)
        mark = fingerprint(x, attention, *states)
        key = (mark, is_step, lengths is None, now)
        call = self._calls.get(key)
        if call is None:
            call = Call(self._stack, self._options, x, states, attention, lengths is not None, is_step)
            if mark is not None:
                self._calls.keep(key, call)
        ranks = None if lengths is None else call.ranks(lengths)
        of_inputs, of_states = call.routine.pack_keys
        packs = (
            self._packs.get(of_inputs) or self._pack(call, 0),
            self._packs.get(of_states) or self._pack(call, 1),
        )
        result = call.run(packs, x, states, attention, ranks)
        shortcut = call.shortcut(packs, x, states, *result) if call is last_call else None
        self._recent[is_step] = (call, now, shortcut)
        return result

    def _pack(self, call: Call, side: int) -> list[Array]:
        slots = self._stack.slots({key: with_rows(array, call.dtype) for key, array in self._weights.items()})
        return self._packs.keep(call.routine.pack_keys[side], call.routine.pack(side, slots))

    def _describe(self, x: Any, state: Any = None, lengths: Any = None, *, attention: Any = None) -> Request:
        if attention is not None and not self._stack.network.traits.takes_attention:
            raise TypeError("only a GRU takes attention")
        arrays = (as_array("x", x), as_states("state", state, self._is_pair), as_attention(attention))
        call = Call(self._stack, self._options, *arrays, lengths is not None)
        call.ranks(lengths)
        return call.request

    def __getstate__(self) -> dict[str, Any]:
        cell, options = self._stack.network.cell, self._options._asdict()
        state = {"format": PICKLE_FORMAT, "cell": cell, "weights": self._weights, "options": options}
        return state | own_attributes(self, _Recurrent)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format(type(self).__name__, state.get("format"))
        self._prepare(state["cell"], state["weights"], "", Options(**state["options"]))
        restore_attributes(self, state)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._stack.network._asdict().items())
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
        options = Options(batch_first, reverse, merge, method, workers)
        self._prepare(plain_cell(activation), weights, prefix, options)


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
        self._prepare("lstm", weights, prefix, Options(batch_first, reverse, merge, method, workers))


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
        options = Options(batch_first, reverse, merge, method, workers)
        self._prepare(gru_cell(linear_before_reset), weights, prefix, options)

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
        return self._run(x, state, attention, lengths, False)

    def step(
        self, x: ArrayLike, state: ArrayLike | None = None, attention: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        """Run one step.

        Parameters
        ----------
        x : array_like
            ``(N, inputs)`` or ``(inputs,)``.
        state : optional
            What the last call returned. The default is zeros.
        attention : array_like, optional
            Shaped as `x` less its last axis.

        Returns
        -------
        y : ndarray
            The last layer's output, laid out as `x` is.
        state
            For the next call.
        """
        return self._run(x, state, attention, None, True)
