"""`Conv` and `ConvTranspose`: convolutions that own their weights and pack them once."""

from functools import partial
from itertools import zip_longest
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.conv_vjp import layer_vjp
from fastconv._api.explain import Prepared
from fastconv._api.inputs import as_array, as_conv_weights, as_operand, as_out, on_host
from fastconv._api.post import Post, PostOp, as_ops, followed_by, joined, quantized_type
from fastconv._api.stored import (
    Weighted,
    as_constants,
    check_pickle_format,
    frozen,
    restore_attributes,
    state_of,
)
from fastconv._api.stream.layers import LayerStream
from fastconv._core import checks
from fastconv._core.dtypes import Array, DType, as_dtype
from fastconv._core.quantized import Quantized
from fastconv._graph.graph import Graph
from fastconv._graph.ops import conv
from fastconv._graph.ops.geometry import Options
from fastconv._graph.ops.quantized import check_weights
from fastconv._graph.ops.window import Padding, PerAxis
from fastconv._graph.post import check_operand
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled
from fastconv._solvers.registry import checked_method


def _build(
    layer: Weighted, kept: list[Value | None], graph: Graph, x: Any, post: Any, dtype: DType | None = None
) -> Value:
    """`kept` has the values per channel of the layer's own instructions, which a device uploads once."""
    if graph.inputs[0].spec.device is not None:
        post = [step._replace(operand=own) if own else step for step, own in zip_longest(post, kept)]
    return layer.add_to(graph, x, post, dtype, graph.out)


def _copy_of(name: str, value: Any) -> Any:
    """It is on the host, so that it can be read-only, and its pickle needs no device."""
    return frozen(as_array(name, on_host(name, value)))


def _checked_method(kind: str, method: object) -> str:
    """A layer runs where its input is, so it takes the names of a CUDA device's solvers too."""
    try:
        return checked_method(kind, method)
    except ValueError:
        from fastconv._cuda.target import FAMILIES

        if isinstance(method, str) and method in FAMILIES["forward"].methods:
            return method
        raise


def owned(op: PostOp, channels: int) -> PostOp:
    """Values per channel are weights too, so the layer copies them. Operands stay the caller's."""
    if not any(step.per_channel for step in op.instructions):
        return op
    for step in op.instructions:
        check_operand(op.name, getattr(step.operand, "shape", ()), True, (), channels)
    args = (_copy_of(op.name, arg) if hasattr(arg, "shape") else arg for arg in op.args)
    return PostOp.makers[op.name](*args)


_NO_OPTIONS: dict[str, Any] = {}


class Layer(Prepared):
    """What `Conv` and `ConvTranspose` share."""

    # With no __dict__, setting an option, which would have no effect, is an error.
    __slots__ = ("_bias", "_post", "_run", "_stream", "_w", "_weighted")
    _transposed: bool

    def _set_up(self, w: Any, bias: ArrayLike | None, post: Post, **keywords: Any) -> None:
        dtype, method, workers = map(keywords.pop, ("dtype", "method", "workers"))
        is_quantized = isinstance(w, Quantized)
        values = _copy_of("w", w.values if is_quantized else w)
        self._w: Any = w._with(values) if is_quantized else values
        options = Options.of(self._w.shape, transposed=self._transposed, **keywords)
        self._bias: Array | None = None if bias is None else _copy_of("bias", bias)
        if self._bias is not None:
            conv.check_bias(self._bias.shape, options.channels[1])
        ops = [owned(op, options.channels[1]) for op in as_ops(post)]
        self._post = joined(ops)
        own_type = None if dtype is None else as_dtype(dtype)
        if self._post[1] is not None:
            quantized_type(self._post[1], own_type, None)
        kind = "transposed" if self._transposed else "forward"
        kind = "integer" if is_quantized and str(method).startswith("integer") else kind
        op = conv.Conv(options, own_type, _checked_method(kind, method), checks.worker_count(workers), True)
        weights = as_conv_weights(self._w, {**keywords, "transposed": self._transposed})
        self._weighted = Weighted(op, as_constants(weights), as_constants(self._bias), ops)
        if is_quantized:
            check_weights(self._weighted.w, self._weighted.bias, options)
        self._stream: LayerStream | None = None
        kept = [as_constants(step.operand) if step.per_channel else None for step in self._post[0]]
        self._run = compiled(partial(_build, self._weighted, kept)).run

    @property
    def w(self) -> Array | Any:
        """The layer's copy of its weights, read-only and on the host. It is an array or a `Quantized`."""
        return self._w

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
        own = self._post
        instructions, template = own if post is None else followed_by(self._weighted.ops, own, post)
        arguments, target = (as_operand("x", x), instructions), None if out is None else as_out(out)
        if template is None:
            y = self._run(arguments, target, _NO_OPTIONS)
            return y if target is out else out  # another library's array, of which CuPy had a view
        options = {"dtype": quantized_type(template, self._weighted.op.dtype, target)}
        return template._with(self._run(arguments, target, options))

    def _vjp(self, x: ArrayLike, *, post: Post = None, out: Array | None = None) -> tuple[Array, Any]:
        op, _, _, ops = self._weighted
        options = {**op.options.keywords(), "method": op.method, "workers": op.workers, "dtype": op.dtype}
        return layer_vjp(self._transposed, x, self._w, self._bias, ops, as_ops(post), out=out, **options)

    def stream(
        self, chunk: ArrayLike | Quantized, state: Any = None, *, post: Post = None, flush: bool = False
    ) -> tuple[Array | Any, Any]:
        """Apply a 1-D layer to the next piece of a signal.

        Parameters
        ----------
        chunk : array_like
            As `x`, of any length, even 0. The batch must stay the same, and so must the scale and
            zero point of `Quantized` chunks.
        state : StreamState, optional
            None at the start, and then what the last call returned.
        post : op, str or list of them, optional
            Runs on this piece of the result, after the layer's own.
        flush : bool
            The signal ends with this chunk, so the outputs that read the padding after it come too.

        Returns
        -------
        y : ndarray
            Every output that the signal so far determines, and that was not given before. The pieces,
            joined, are the result for the whole signal.
        state : StreamState
            For the next call. After a flush it is None.

        Examples
        --------
        >>> import fastconv as fc
        >>> layer = fc.Conv([[[1.0, 10]]], padding="causal")
        >>> first, state = layer.stream([[1.0, 2]], None)
        >>> second, state = layer.stream([[3.0]], state)
        >>> first, second
        (array([[10., 21.]]), array([[32.]]))
        """
        self._stream = self._stream or LayerStream([self._weighted])
        return self._stream.advance(chunk, state, post, flush)

    def __getstate__(self) -> dict[str, Any]:
        own = self._weighted.op
        options = {**own.options.keywords(), "method": own.method, "workers": own.workers, "dtype": own.dtype}
        post = [(op.name, op.args) for op in self._weighted.ops]
        return state_of(self, Layer, w=self.w, bias=self._bias, post=post, options=options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format(type(self).__name__, state.get("format"))
        post = [PostOp.makers[name](*args) for name, args in state["post"]]
        w, bias = state["w"], state["bias"]
        if isinstance(w, Quantized) and bias is not None and bias.dtype.kind in "biu":
            bias = bias if bias.dtype.name == "int32" else bias.astype(float)  # reals, in format 1
        self._set_up(w, bias, post, **state["options"])
        restore_attributes(self, state)

    def __repr__(self) -> str:
        defaults = Options.of(self._w.shape, transposed=self._transposed).keywords()
        changed = [f"{k}={v!r}" for k, v in self._weighted.op.options.keywords().items() if v != defaults[k]]
        post = [f"post={self._weighted.ops}"] if self._weighted.ops else []
        return f"{type(self).__name__}({', '.join([f'<{self._w.dtype} {self._w.shape}>', *changed, *post])})"


class Conv(Layer):
    """`conv` with fixed weights and options: the fast way to run a layer more than once.

    It copies the weights and packs them on first use. It can be pickled, and shared between threads.
    It runs where its input is, on the CPU or a CUDA device, wherever the weights came from.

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
        others = {"groups": groups, "channels_last": channels_last, "method": method, "workers": workers}
        self._set_up(w, bias, post, dtype=dtype, **window, **others)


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
        window = {"stride": stride, "padding": padding, "dilation": dilation}
        others = {"groups": groups, "channels_last": channels_last, "method": method, "workers": workers}
        self._set_up(w, bias, post, dtype=dtype, output_padding=output_padding, **window, **others)
