"""`Conv` and `ConvTranspose`: convolutions that own their weights and pack them once."""

from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastconv._api import quantized_layers
from fastconv._api.call import VAST, Call, Described, checked_bias, flat
from fastconv._api.dispatch import Request
from fastconv._api.geometry import Options
from fastconv._api.inputs import Array, as_array, as_dtype
from fastconv._api.integer_call import IntegerWeights
from fastconv._api.post import Op, Post, Program, as_ops, instructions_of
from fastconv._api.quantized_conv import Ending, is_quantized
from fastconv._api.stored import (
    PICKLE_FORMAT,
    check_pickle_format,
    frozen,
    own_attributes,
    restore_attributes,
)
from fastconv._api.stream import Framing, StreamState, advance, check_timeless, framing_of
from fastconv._api.window import Padding, PerAxis
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import Quantized
from fastconv._core.settings import current
from fastconv._kernels.arrays import fingerprint
from fastconv._kernels.program import PostList
from fastconv._planner import checked_method, circumstances, plan_for

#: A call, its packed weights, and the layer's own post-ops as instructions and as kernels read them.
Ready = tuple[Call, Any, Program, PostList | None]


def _owned(op: Op) -> Op:
    """Values per channel are weights too, so the layer copies them. Operands stay the caller's."""
    if not any(instruction.per_channel for instruction in op.instructions):
        return op
    return Op.makers[op.name](*(frozen(arg) if isinstance(arg, np.ndarray) else arg for arg in op.args))


class Layer:
    """What `Conv` and `ConvTranspose` share."""

    # With no __dict__, setting an option, which would have no effect, is an error.
    __slots__ = (
        "__weakref__", "_bias", "_dtype", "_integers", "_is_quantized", "_method", "_ops", "_options",
        "_packs", "_quantized", "_ready", "_streaming", "_suits", "_w", "_workers",
    )  # fmt: skip
    _transposed: bool

    def _set_up(
        self,
        w: ArrayLike | Quantized,
        bias: ArrayLike | None,
        post: Post,
        dtype: DTypeLike | None,
        method: str,
        workers: int | None,
        **options: Any,
    ) -> None:
        self._w: Array = frozen(as_array("w", w.values if isinstance(w, Quantized) else w))
        self._options = Options.of(self._w.shape, transposed=self._transposed, **options)
        channels = self._options.channels[1]
        self._bias = None if (given := checked_bias(bias, channels)) is None else frozen(given)
        self._ops = [_owned(op) for op in as_ops(post)]
        instructions_of([op for op in self._ops if any(i.per_channel for i in op.instructions)], (), channels)
        self._dtype = None if dtype is None else as_dtype(dtype)
        self._integers, kind = None, "transposed" if self._transposed else "forward"
        if isinstance(w, Quantized):
            self._integers = IntegerWeights(w._with(self._w), self._bias, self._options)
            kind = "integer" if str(method).startswith("integer") else kind
        self._is_quantized = is_quantized(None, w, Ending.of(self._ops, self._dtype, None).ops)
        self._method = checked_method(kind, method)
        self._workers = checks.worker_count(workers)
        self._ready: BoundedCache[Hashable, Ready] = BoundedCache(32)
        self._packs: BoundedCache[Hashable, Any] = BoundedCache(4)
        self._quantized: BoundedCache[Hashable, Any] = BoundedCache(64)
        self._suits: dict[tuple[str, str], bool] = {}
        self._streaming: tuple[Framing, Layer, Layer] | None = None

    @property
    def w(self) -> Array | Any:
        """The layer's copy of its weights, read-only. It is an array or a `Quantized`."""
        return self._w if self._integers is None else self._integers.w

    @property
    def bias(self) -> Array | None:
        """The layer's copy of its bias, read-only."""
        return self._bias

    def __call__(
        self, x: ArrayLike | Quantized, *, post: Post = None, out: Array | None = None
    ) -> Array | Any:
        """Apply the layer.

        Parameters
        ----------
        x : array_like
            Of any batch and spatial size, in either memory order.
        post : op, str or list of them, optional
            Runs after the layer's own.
        out : ndarray, optional
            Where the result goes.

        Returns
        -------
        ndarray
            What the function returns.
        """
        if type(x) is not np.ndarray or post is not None or self._is_quantized:
            ops = as_ops(post)
            if self._is_quantized or is_quantized(x, None, ops):
                return quantized_layers.call(self, x, ops, out)
            x = x if type(x) is np.ndarray else as_array("x", x)
        key = fingerprint(x, out), circumstances()
        call, packed, program, own = self._ready.get(key) or self._prepare(key, x, out)
        if post is not None:
            program += instructions_of(ops, call.shape, call.channels)
        elif out is None:
            y = call.allocate()
            call.routine.run(x, y, call.axes, packed, own)
            return y
        return call.run(x, packed, program, out)

    def stream(
        self, chunk: ArrayLike | Quantized, state: StreamState | None = None, *, post: Post = None
    ) -> tuple[Array | Any, StreamState | None]:
        """Apply a 1-D layer with ``padding="causal"`` to the next piece of a signal.

        Parameters
        ----------
        chunk : array_like
            As `x`, of any length, even 0. The batch must stay the same, and so must the scale and
            zero point of `Quantized` chunks.
        state : optional
            None at the start, and then what the last call returned. It is never changed, so it can be
            kept, pickled, and used again.
        post : op, str or list of them, optional
            Runs on this piece of the result, after the layer's own.

        Returns
        -------
        y : ndarray
            Every output that the signal so far determines, and that was not given before. The pieces,
            joined, are the result for the whole signal.
        state
            For the next call.

        Examples
        --------
        >>> import fastconv as fc
        >>> layer = fc.Conv([[[1.0, 10]]], padding="causal")
        >>> first, state = layer.stream([[1.0, 2]], None)
        >>> second, state = layer.stream([[3.0]], state)
        >>> first, second
        (array([[10., 21.]]), array([[32.]]))
        """
        framing, inner, causal = self._streaming = self._streaming or self._for_streams()
        if isinstance(chunk, Quantized):
            if chunk.axis is not None:
                raise ValueError(f"chunk must have one scale, got one for each index of axis {chunk.axis}")
            framing = framing._replace(scale=float(chunk.scale), zero_point=int(chunk.zero_point))
        values = chunk.values if isinstance(chunk, Quantized) else as_array("chunk", chunk)
        if state is None:
            causal._options.geometry(values.shape, "chunk")
        cells, state = advance(framing, values, state)
        if cells is None:
            inner, cells = causal, values[framing.cells(0, 0)]
        return inner(chunk._with(cells) if isinstance(chunk, Quantized) else cells, post=post), state

    def _for_streams(self) -> tuple[Framing, "Layer", "Layer"]:
        """Also the layer for a chunk joined to the cells before it, and one that takes an empty chunk."""
        framing, options = framing_of(self._options)
        check_timeless(self._ops, framing)
        causal = self._options._replace(window=self._options.window._replace(padding="causal"))
        return framing, self._twin(options), self._twin(causal)

    def _twin(self, options: Options) -> "Layer":
        """It shares the weights, and has none of a subclass's behaviour."""
        twin: Layer = object.__new__(ConvTranspose if self._transposed else Conv)
        for name in set(Layer.__slots__) - {"__weakref__"}:
            setattr(twin, name, getattr(self, name))
        twin._options, twin._streaming = options, None
        twin._ready, twin._packs, twin._quantized = BoundedCache(64), BoundedCache(4), BoundedCache(64)
        return twin

    def _described(self, x: Array, out: Array | None, shape: tuple[int, ...] | None = None) -> Described:
        """With `shape`, `x` gives only the type and the memory order."""
        geometry = self._options.geometry(as_array("x", x).shape if shape is None else shape)
        own = Described.of(geometry, x, self._w.dtype, self._dtype, out, self._method, self._workers, True)
        return own._replace(request=own.request._replace(method="direct")) if self._shuns(own) else own

    def _shuns(self, described: Described) -> bool:
        """Whether "auto" would choose a transform whose guards turn these weights down."""
        problem, outputs = described.problem, prod(described.geometry.frame.shape(described.geometry.y))
        if described.geometry.is_empty or outputs > VAST or current().chosen_method(self._method) != "auto":
            return False
        plan = plan_for(*described.request, measure=False)
        key = plan.method, problem.dtype
        if not plan._solver.direct and key not in self._suits:
            w = flat(self._w, np.dtype(problem.dtype))
            self._suits[key] = plan._solver.suits(problem, plan.config, plan._target, w)
        return not self._suits.get(key, True)

    def _prepare(self, key: tuple[Hashable, Hashable], x: Array, out: Array | None) -> Ready:
        ready = self._ready_for(Call(self._described(x, out)))
        return ready if key[0] is None else self._ready.keep(key, ready)

    def _ready_for(self, call: Call) -> Ready:
        program = instructions_of(self._ops, call.shape, call.channels)
        return call, self._packed(call), program, PostList(program, call.axes) if program else None

    def _packed(self, call: Call) -> Any:
        key = call.real, call.routine.pack_key, call.plan._target.flush_denormals
        packed = self._packs.get(key)
        if packed is None:
            if len(self._packs) == self._packs.limit:
                self._ready.clear()  # its entries would keep a forgotten pack alive
            packed = self._packs.keep(key, call.pack(self._w, self._bias))
        return packed

    def _describe(self, x: Any, *, post: Post = None, out: Array | None = None) -> Request:
        if self._is_quantized or is_quantized(x, None, as_ops(post)):
            return quantized_layers.describe(self, x, as_ops(post), out)
        described = self._described(as_array("x", x), out)
        geometry = described.geometry
        instructions_of([*self._ops, *as_ops(post)], geometry.frame.shape(geometry.y), geometry.y.channels)
        return described.request

    def __getstate__(self) -> dict[str, Any]:
        options = {**self._options.keywords(), "method": self._method, "workers": self._workers}
        post = [(op.name, op.args) for op in self._ops]
        return {
            "format": PICKLE_FORMAT,
            "w": self.w,
            "bias": self._bias,
            "post": post,
            "options": {**options, "dtype": self._dtype},
            **own_attributes(self, Layer),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format(type(self).__name__, state.get("format"))
        post = [Op.makers[name](*args) for name, args in state["post"]]
        w, bias = state["w"], state["bias"]
        if isinstance(w, Quantized) and bias is not None and bias.dtype.kind in "biu":
            bias = (
                bias if bias.dtype.name == "int32" else bias.astype(float)
            )  # in format 1 the others are real
        self._set_up(w, bias, post, **state["options"])
        restore_attributes(self, state)

    def __repr__(self) -> str:
        defaults = Options.of(self._w.shape, transposed=self._transposed).keywords()
        changed = [f"{k}={v!r}" for k, v in self._options.keywords().items() if v != defaults[k]]
        post = [f"post={self._ops}"] if self._ops else []
        return f"{type(self).__name__}({', '.join([f'<{self._w.dtype} {self._w.shape}>', *changed, *post])})"


class Conv(Layer):
    """`conv` with fixed weights and options: the fast way to run a layer more than once.

    It copies the weights and packs them on first use. It can be pickled, and shared between threads.

    Parameters
    ----------
    w, bias, stride, padding, dilation, groups, padding_mode, channels_last, post, dtype, method, workers
        As for `conv`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> layer = fc.Conv(np.ones((8, 3, 3, 3), "f"), stride=2, padding=1, post="relu")
    >>> layer(np.ones((1, 3, 32, 32), "f")).shape
    (1, 8, 16, 16)
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ()
    _transposed = False

    def __init__(
        self,
        w: ArrayLike | Quantized,
        bias: ArrayLike | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        channels_last: bool = False,
        post: Post = None,
        dtype: DTypeLike | None = None,
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        window = {"stride": stride, "padding": padding, "dilation": dilation, "padding_mode": padding_mode}
        self._set_up(
            w, bias, post, dtype, method, workers, groups=groups, channels_last=channels_last, **window
        )


class ConvTranspose(Layer):
    """`conv_transpose` with fixed weights and options. See `Conv`.

    Parameters
    ----------
    w, bias, stride, padding, output_padding, dilation, groups, channels_last, post, dtype, method, workers
        As for `conv_transpose`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> layer = fc.ConvTranspose(np.ones((8, 3, 4, 4), "f"), stride=2, padding=1)
    >>> layer(np.ones((1, 8, 16, 16), "f")).shape
    (1, 3, 32, 32)
    """

    __module__ = "fastconv"
    __slots__ = ()
    _transposed = True

    def __init__(
        self,
        w: ArrayLike | Quantized,
        bias: ArrayLike | None = None,
        *,
        output_padding: PerAxis = 0,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        channels_last: bool = False,
        post: Post = None,
        dtype: DTypeLike | None = None,
        method: str = "auto",
        workers: int | None = None,
    ) -> None:
        window = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "output_padding": output_padding,
        }
        self._set_up(
            w, bias, post, dtype, method, workers, groups=groups, channels_last=channels_last, **window
        )
