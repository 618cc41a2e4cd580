"""`matmul`, `linear` and `Linear`."""

from functools import partial
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from fastconv._api.explain import Prepared, explainable
from fastconv._api.inputs import as_array
from fastconv._api.layers import owned
from fastconv._api.nn.calls import optional, run
from fastconv._api.post import Post, PostOp, as_ops, joined, quantized_type
from fastconv._api.stored import check_pickle_format, frozen, restore_attributes, state_of
from fastconv._api.traced_vjp import differentiable
from fastconv._core import checks
from fastconv._core.dtypes import Array, as_dtype
from fastconv._graph.graph import Graph
from fastconv._graph.ops import matmul as products
from fastconv._graph.values import Value
from fastconv._planner.cache import compiled


def _check_weights(w: tuple[int, ...], bias: Value | Array | None) -> None:
    if len(w) != 2:
        raise ValueError(f"w must have shape (out, in), got {w}")
    if bias is not None and bias.shape != w[:1]:
        raise ValueError(f"bias has shape {bias.shape} but w has {w[0]} outputs; pass ({w[0]},)")


def _build_linear(graph: Graph, x: Value, w: Value, bias: Value | None, post: Any, **options: Any) -> Value:
    _check_weights(w.shape, bias)
    if x.shape[-1:] != w.shape[1:]:
        raise ValueError(f"x has shape {x.shape} but w expects {w.shape[1]} values along its last axis")
    columns = w.view(w.shape[::-1], w.spec.strides[::-1])
    return products.matmul(graph, x, columns, bias, post, graph.out, **options)


def _build_layer(w: Value, bias: Value | None, graph: Graph, x: Value, post: Any, **options: Any) -> Value:
    return _build_linear(graph, x, w, bias, post, **options)


_linear = compiled(_build_linear)
_matmul = compiled(
    lambda graph, a, b, post, **own: products.matmul(graph, a, b, None, post, graph.out, **own)
)


@explainable
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """The matrix product ``a @ b``, on fastconv's threads and without BLAS.

    Parameters
    ----------
    a, b : array_like
        ``(..., M, K)`` and ``(..., K, N)``. As in `numpy.matmul`, the batches broadcast, and either may be
        a vector. Any strides and any real type.
    post, dtype, out, workers
        As for `conv`. Values per channel run along the last axis.

    Returns
    -------
    ndarray
        ``(..., M, N)``. It has the memory order of `a` if that has the whole batch, and otherwise C order.

    See Also
    --------
    Linear : For a fixed `b`, which it packs once.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.matmul([[1.0, 2], [3, -4]], [10.0, 100], post="relu")
    array([210.,   0.])
    """
    return run(_matmul, (as_array("a", a), as_array("b", b)), post, out, {"dtype": dtype, "workers": workers})


@explainable
def linear(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    post: Post = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array | Any:
    """A fully connected layer over the last axis: ``x @ w.T + bias``.

    Parameters
    ----------
    x : array_like
        ``(..., in)``. Any strides and any real type.
    w : array_like
        ``(out, in)``, as in PyTorch.
    bias : array_like, optional
        ``(out,)``.
    post, dtype, out, workers
        As for `conv`. Values per channel run along the last axis.

    Returns
    -------
    ndarray
        ``(..., out)``, in the memory order of `x`.

    See Also
    --------
    Linear : The prepared layer, which is faster for repeated use.

    Examples
    --------
    >>> import fastconv as fc
    >>> fc.linear([[1.0, 2]], [[1.0, 10], [-1, 0]], [100.0, 0])
    array([[121.,  -1.]])
    """
    arrays = as_array("x", x), as_array("w", w), optional("bias", bias)
    return run(_linear, arrays, post, out, {"dtype": dtype, "workers": workers})


class Linear(Prepared):
    """`linear` with fixed weights and options: the fast way to run a layer more than once.

    It copies the weights and packs them on first use. It can be pickled, and shared between threads.

    Parameters
    ----------
    w, bias, post, dtype, workers
        As for `linear`.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> layer = fc.Linear(np.ones((10, 64), "f"), post="relu")
    >>> layer(np.ones((2, 5, 64), "f")).shape
    (2, 5, 10)
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ("_bias", "_function", "_ops", "_options", "_w")

    def __init__(
        self,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        post: Post = None,
        dtype: DTypeLike | None = None,
        workers: int | None = None,
    ) -> None:
        self._w: Array = frozen(as_array("w", w))
        self._bias: Array | None = None if bias is None else frozen(as_array("bias", bias))
        _check_weights(self._w.shape, self._bias)
        self._ops = [owned(op, len(self._w)) for op in as_ops(post)]
        own_type = None if dtype is None else as_dtype(dtype)
        if (template := joined(self._ops)[1]) is not None:
            quantized_type(template, own_type, None)
        self._options = {"dtype": own_type, "workers": checks.worker_count(workers)}
        constants = Value.of(self._w), None if self._bias is None else Value.of(self._bias)
        self._function = compiled(partial(_build_layer, *constants))

    @property
    def w(self) -> Array:
        """The layer's copy of its weights, read-only."""
        return self._w

    @property
    def bias(self) -> Array | None:
        """The layer's copy of its bias, read-only."""
        return self._bias

    def __call__(self, x: ArrayLike, *, post: Post = None, out: Array | None = None) -> Array | Any:
        """Apply the layer.

        Parameters
        ----------
        x : array_like
            ``(..., in)``.
        post : op, str or list of them, optional
            Runs after the layer's own.
        out : ndarray, optional
            Where the result goes.

        Returns
        -------
        ndarray
            What `linear` returns.
        """
        ops = self._ops if post is None else self._ops + as_ops(post)
        return run(self._function, (as_array("x", x),), ops or None, out, self._options.copy())

    def __getstate__(self) -> dict[str, Any]:
        post = [(op.name, op.args) for op in self._ops]
        return state_of(self, Linear, w=self._w, bias=self._bias, post=post, options=dict(self._options))

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format(type(self).__name__, state.get("format"))
        post = [PostOp.makers[name](*args) for name, args in state["post"]]
        Linear.__init__(self, state["w"], state["bias"], post=post, **state["options"])
        restore_attributes(self, state)

    def __repr__(self) -> str:
        post = f", post={self._ops}" if self._ops else ""
        return f"{type(self).__name__}(<{self._w.dtype} {self._w.shape}>{post})"


differentiable(matmul, "a", "b")
differentiable(linear, "x", "w", "bias")
