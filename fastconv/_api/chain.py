"""`Chain`: layers that run one after another, band by band."""

from collections.abc import Hashable, Iterable
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._api.call import Call, Described, apart_from
from fastconv._api.dispatch import Request
from fastconv._api.inputs import Array, apart, as_array, checked_out
from fastconv._api.layers import Layer, Ready
from fastconv._api.post import Post, Program, as_ops, instructions_of
from fastconv._api.quantized_conv import is_quantized
from fastconv._api.stored import PICKLE_FORMAT, check_pickle_format, own_attributes, restore_attributes
from fastconv._core import checks
from fastconv._core.cache import BoundedCache
from fastconv._core.quantized import Quantized
from fastconv._graph.ops.axes import Extent
from fastconv._kernels.runtime.arrays import fingerprint
from fastconv._kernels.runtime.bands import BandedProgram
from fastconv._kernels.runtime.program import PostList
from fastconv._planner import circumstances, plan_for, thread_count
from fastconv._solvers.bands import ChainProblem, Link


class _Stage(NamedTuple):
    """One layer, or several that are fused. `packed` and `posts` are as `routine.run` takes them."""

    layers: list[Ready]
    routine: Any
    packed: Any
    posts: Any

    @classmethod
    def of(cls, layers: list[Ready], fused: BandedProgram | None) -> "_Stage":
        calls, packs, _, posts = zip(*layers, strict=True)
        return (
            cls(layers, fused, packs, posts) if fused else cls(layers, calls[0].routine, packs[0], posts[0])
        )

    def finish(self, x: Array, post: Program, out: Array | None) -> Array:
        """Run with more post-ops, or into `out`."""
        call, packed, program, _ = self.layers[-1]
        if len(self.layers) == 1:
            return call.run(x, packed, program + post, out)
        if out is None:
            out, posts = call.allocate(), (*self.posts[:-1], PostList(program + post, call.axes))
        else:
            x = apart(x, out)
            programs = [tuple(apart_from(out, i, False) for i in layer[2]) for layer in self.layers[:-1]]
            programs.append(tuple(apart_from(out, i) for i in program + post))
            posts = tuple(PostList(program, call.axes) for program in programs)
        self.routine.run(x, out, call.axes, self.packed, posts)
        return out


def _check_fit(i: int, before: Layer, layer: Layer) -> None:
    first, second = before._options, layer._options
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


def _likeness(described: Described) -> Array:
    """A tiny array with the type and memory order that the result will have."""
    frame, _, y, _ = described.geometry
    tiny = Extent(min(y.batch, 2), min(y.channels, 2), tuple(min(size, 2) for size in y.sizes))
    return frame.allocator(tiny, described.dtype, described.problem.y_order.channels_inner)()


class Chain:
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
    __slots__ = ("__weakref__", "_is_quantized", "_layers", "_stages")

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
        self._layers, self._is_quantized = tuple(found), any(layer._is_quantized for layer in found)
        self._stages: BoundedCache[Hashable, list[_Stage]] = BoundedCache(32)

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
        if (type(x) is not np.ndarray or post is not None or self._is_quantized) and self._is_in_turn(
            x, post
        ):
            for layer in self._layers[:-1]:
                x = layer(x)
            return self._layers[-1](x, post=post, out=out)
        y: Array = x if type(x) is np.ndarray else as_array("x", x)
        key = fingerprint(y, out), circumstances()
        stages = self._stages.get(key) or self._prepare(key, y, out)
        last = None if post is None and out is None else stages[-1]
        if last is not None:
            call = last.layers[-1][0]
            more = instructions_of(as_ops(post), call.shape, call.channels)
            if out is not None and not out.flags.writeable:
                checked_out(out, call.shape)
        for stage in stages:
            if stage is last:
                return stage.finish(y, more, out)
            call = stage.layers[-1][0]
            source, y = y, call.allocate()
            stage.routine.run(source, y, call.axes, stage.packed, stage.posts)
            del source
        return y

    def _is_in_turn(self, x: object, post: Post) -> bool:
        """Layers with anything `Quantized` are not fused."""
        return self._is_quantized or is_quantized(x, None, as_ops(post))

    def _described(self, x: Array, out: Array | None) -> list[Described]:
        described: list[Described] = []
        shape = x.shape
        for i, layer in enumerate(self._layers):
            try:
                described.append(layer._described(x, out if i == len(self._layers) - 1 else None, shape))
            except ValueError as error:
                raise ValueError(f"in layer {i} of the chain, {error}") from None
            geometry = described[-1].geometry
            x, shape = _likeness(described[-1]), geometry.frame.shape(geometry.y)
        return described

    def _request(self, described: list[Described], measure: bool) -> Request:
        threads = [thread_count(each.request.workers) for each in described]
        traits = [(d.geometry.frame, n, d.geometry.is_empty) for d, n in zip(described, threads, strict=True)]
        links = []
        for i, each in enumerate(described):
            plan = plan_for(*each.request, measure=measure)
            follows = traits[i - 1] == traits[i] == (each.geometry.frame, max(threads), False)
            size = prod(each.geometry.frame.shape(each.geometry.y)) * each.dtype.itemsize
            links.append(Link(each.problem, plan._solver, plan.config, follows, size))
        return Request(ChainProblem(tuple(links)), "auto", max(threads))

    def _prepare(self, key: tuple[Hashable, Hashable], x: Array, out: Array | None) -> list[_Stage]:
        described = self._described(x, out)
        calls = [Call(each) for each in described]
        ready = [layer._ready_for(call) for layer, call in zip(self._layers, calls, strict=True)]
        fused = {
            group.first: (group.end, p) for group, p in self._request(described, True).plan()._routine.items()
        }
        stages, first = [], 0
        while first < len(ready):
            end, program = fused.get(first, (first + 1, None))
            stages.append(_Stage.of(ready[first:end], program))
            first = end
        return stages if key[0] is None else self._stages.keep(key, stages)

    def _describe(self, x: ArrayLike, *, post: Post = None, out: Array | None = None) -> Request:
        if self._is_in_turn(x, post):
            raise TypeError("a chain with anything Quantized runs its layers in turn; explain each of them")
        described = self._described(as_array("x", x), out)
        for i, (layer, (geometry, *_)) in enumerate(zip(self._layers, described, strict=True), 1):
            ops = [*layer._ops, *as_ops(post if i == len(described) else None)]
            instructions_of(ops, geometry.frame.shape(geometry.y), geometry.y.channels)
        return self._request(described, False)

    def __getstate__(self) -> dict[str, Any]:
        return {"format": PICKLE_FORMAT, "layers": self._layers, **own_attributes(self, Chain)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_format("Chain", state.get("format"))
        Chain.__init__(self, state["layers"])
        restore_attributes(self, state)

    def __repr__(self) -> str:
        return f"Chain({list(self._layers)})"
