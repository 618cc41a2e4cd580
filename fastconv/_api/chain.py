"""`Chain`: layers that run one after another, band by band."""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

from numpy.typing import ArrayLike

from fastconv._api.explain import Prepared
from fastconv._api.inputs import as_operand, as_out
from fastconv._api.layers import Layer
from fastconv._api.post import Post, as_ops, joined, quantized_type
from fastconv._api.stored import Weighted, check_pickle_format, restore_attributes, state_of
from fastconv._api.stream.layers import LayerStream
from fastconv._core import checks, settings
from fastconv._core.dtypes import Array, DType
from fastconv._core.quantized import Quantized, QuantizedOperand
from fastconv._graph.graph import Graph, Node
from fastconv._graph.values import Value, check_on_host
from fastconv._planner.bands import band, chain_node
from fastconv._planner.cache import compiled


def _build(layers: list[Weighted], graph: Graph, x: Any, *posts: Any, dtype: DType | None = None) -> Value:
    """`dtype` is that of a `Quantized` result."""
    check_on_host("x", x)
    convolutions = []
    for i, (layer, post) in enumerate(zip(layers, posts, strict=True)):
        template, is_last = joined(layer.ops)[1], i == len(layers) - 1
        own = dtype if is_last else None if template is None else template.dtype
        try:
            x = y = layer.add_to(graph, x, post, own, graph.out if is_last else None)
        except ValueError as error:
            raise ValueError(f"in layer {i} of the chain, {error}") from None
        if template is not None:
            x = QuantizedOperand(y, Value.number(template.scale), Value.number(template.zero_point), None)
        convolutions.append(next(node for node in graph.nodes[::-1] if isinstance(node, Node)))
    if settings.current().is_dry_run:
        graph.nodes.append(chain_node(convolutions))  # what `explain` shows
    elif not graph.is_network:  # which is banded as a whole
        graph.results = (y,)
        band(graph)
    return y


def _check_fit(i: int, before: Layer, layer: Layer) -> None:
    first, second = before._weighted.op.options, layer._weighted.op.options
    for what, given, taken in (
        ("spatial axes", len(first.window.kernel), len(second.window.kernel)),
        ("as channels_last", first.channels_last, second.channels_last),
        ("channels", first.channels[1], second.channels[0]),
    ):
        if given != taken:
            raise ValueError(
                f"layer {i - 1} of the chain gives {given} {what} but layer {i} takes {taken}: "
                f"they are {before!r} and {layer!r}"
            )


class Chain(Prepared):
    """Layers that run one after another, with the same result to the bit.

    Where it pays, neighbouring layers run band by band: a thread keeps a few rows of each intermediate
    in its cache, and the whole of it never exists. `explain` tells which layers do.

    Parameters
    ----------
    layers : iterable of Conv, ConvTranspose or Chain
        At least one. Each keeps its own options, post-ops and packed weights.

    Examples
    --------
    >>> import numpy as np, fastconv as fc
    >>> expand = fc.Conv(np.ones((24, 4, 1, 1), "f"), post="relu6")
    >>> depthwise = fc.Conv(np.ones((24, 1, 3, 3), "f"), padding=1, groups=24, post="relu6")
    >>> project = fc.Conv(np.ones((4, 24, 1, 1), "f"))
    >>> x = np.ones((1, 4, 32, 32), "f")
    >>> float(fc.Chain([expand, depthwise, project])(x, post=fc.ops.add(x)).max())
    145.0
    """

    __module__ = "fastconv"  # pickles name the public class
    __slots__ = ("_compiled", "_layers", "_posts", "_stream", "_template")

    def __init__(self, layers: Iterable["Layer | Chain"]) -> None:
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers must be a list of Conv, ConvTranspose or Chain, got {layers!r}")
        found: list[Layer] = []
        for layer in layers:
            if not isinstance(layer, Layer | Chain):
                raise TypeError(
                    f"each layer must be a Conv, ConvTranspose or Chain, got {checks.shown(layer)}; "
                    "an op goes into the post= of the layer before it"
                )
            found += layer.layers if isinstance(layer, Chain) else [layer]
        if not found:
            raise ValueError("layers must hold at least one layer")
        for i, pair in enumerate(pairwise(found), 1):
            _check_fit(i, *pair)
        weighted = [layer._weighted for layer in found]
        self._layers, self._compiled = tuple(found), compiled(partial(_build, weighted))
        self._posts = [joined(layer.ops)[0] for layer in weighted]
        self._template = joined(weighted[-1].ops)[1]
        self._stream: LayerStream | None = None

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, with those of any inner chain in its place."""
        return self._layers

    def __call__(
        self, x: ArrayLike | Quantized, *, post: Post = None, out: Array | None = None
    ) -> Array | Any:
        """Apply the layers.

        Parameters
        ----------
        x : array_like
            Of any batch and spatial size, in either memory order.
        post : op, str or list of them, optional
            Runs after the last layer's own.
        out : ndarray, optional
            Where the result goes. It may overlap `x`.

        Returns
        -------
        ndarray
            The last layer's result.
        """
        posts, template, last = self._posts, self._template, self._layers[-1]._weighted
        if post is not None:
            instructions, template = joined(last.ops + as_ops(post))
            posts = [*posts[:-1], instructions]
        arguments, out = (as_operand("x", x), *posts), None if out is None else as_out(out)
        if template is None:
            return self._compiled.run(arguments, out, {})
        options = {"dtype": quantized_type(template, last.op.dtype, out)}
        return template._with(self._compiled.run(arguments, out, options))

    def stream(
        self, chunk: ArrayLike | Quantized, state: Any = None, *, post: Post = None, flush: bool = False
    ) -> tuple[Array | Any, Any]:
        """Apply 1-D layers to the next piece of a signal.

        Parameters
        ----------
        chunk, state, post, flush
            As for `Conv.stream`. One state serves all the layers.

        Returns
        -------
        y : ndarray
            The last layer's new outputs.
        state : StreamState
            For the next call. After a flush it is None.
        """
        self._stream = self._stream or LayerStream([layer._weighted for layer in self._layers])
        return self._stream.advance(chunk, state, post, flush)

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self, Chain, layers=self._layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format("Chain", state.get("format"))
        Chain.__init__(self, state["layers"])
        restore_attributes(self, state)

    def __repr__(self) -> str:
        return f"Chain({list(self._layers)})"
