"""Convolution calls on small integers, and their comparison with the reference on every solver."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from unittest import mock

import numpy as np

import fastconv as fc
from fastconv import reference

FORWARD = ("conv", "conv_transpose")
PASSES = (*FORWARD, "conv_backward_data", "conv_backward_weights")
MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
#: For Winograd and FFT, as a share of the largest output.
TOLERANCE = {"float32": 5e-5, "float64": 1e-12}

_vast_limits = itertools.count(1 << 60)


def integers(rng, shape, dtype="float32"):
    return rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape).astype(dtype)


def channels_inner(array):
    """The same (N, C, ...) array, lying in memory as (N, ..., C)."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def inside_nans(array):
    """The same values, as a view with NaN on every side."""
    frame = np.full(
        [size + 2 for size in array.shape], np.nan if array.dtype.kind == "f" else 99, array.dtype
    )
    view = frame[(slice(1, -1),) * array.ndim]
    view[...] = array
    return view


def reversed_strides(array):
    return np.flip(np.flip(array).copy())


def stepped(array):
    view = np.zeros([2 * size for size in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim]
    view[...] = array
    return view


def unaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


#: Each gives a writeable array with the same values that lies in memory in another way.
DISGUISES = (inside_nans, reversed_strides, stepped, unaligned, byte_swapped, np.asfortranarray)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_equal(actual, expected, tolerance=0.0, note=""):
    """The same shapes, types and non-finite values, and the others within a share of the largest."""
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), note
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        if not np.array_equal(got, wanted):
            finite = np.isfinite(wanted)
            assert np.array_equal(got[~finite], wanted[~finite], equal_nan=True), note
            error = np.abs(got[finite] - wanted[finite]).max(initial=0)
            assert error <= tolerance * np.abs(wanted[finite]).max(initial=1), f"off by {error}: {note}"


def spoil(result):
    """The allocator hands this memory out again, where right values would hide a missing write."""
    for array in as_tuple(result):
        array[...] = np.nan if array.dtype.kind == "f" else 99


@contextmanager
def forced(plan, config):
    """Make `config` the default of a plan's solver. A limit that was never set misses every cache."""
    configs = plan._solver.configs

    def config_first(problem, machine):
        return itertools.chain([config] * (problem == plan._candidates.problem), configs(problem, machine))

    with (
        mock.patch.object(plan._solver, "configs", config_first),
        fc.config_context(workspace_limit=next(_vast_limits)),
    ):
        yield


def other_configs(plan, count, rng):
    configs = list(
        itertools.islice(plan._solver.configs(plan._candidates.problem, plan._candidates.machine), 200)
    )
    return [configs[i] for i in rng.permutation(len(configs))[:count]]


@dataclass(repr=False)
class Case:
    """One call of the function `name`."""

    name: str
    args: tuple
    options: dict
    #: What inexact post-ops may add to the error, and how much they may magnify that of a transform.
    post_error: float = 0.0
    post_gain: float = 1.0

    def __repr__(self):
        args = [f"{a.dtype}{a.shape}/{a.strides}" if isinstance(a, np.ndarray) else a for a in self.args]
        return f"{self.name} {args} {self.options}"

    def run(self, **options):
        return getattr(fc, self.name)(*self.args, **{**self.options, **options})

    def explain(self, **options):
        return fc.explain(getattr(fc, self.name), *self.args, **{**self.options, **options})

    def layer(self, **options):
        kind = fc.Conv if self.name == "conv" else fc.ConvTranspose
        return kind(*self.args[1:], **{**self.options, **options})

    @cached_property
    def expected(self):
        return getattr(reference, self.name)(*self.args, **self.options)

    def changed(self, change, only=None, **options):
        """The same call with `change` applied to each array argument, or `only` to the one at that place."""
        args = [
            change(arg) if isinstance(arg, np.ndarray) and only in (None, place) else arg
            for place, arg in enumerate(self.args)
        ]
        return replace(self, args=tuple(args), options={**self.options, **options})

    @cached_property
    def fractional(self):
        """Winograd's guards sum whole numbers directly. This twin has fractions in its second array."""
        second = np.asarray(self.args[1])
        if second.dtype.kind != "f":
            return self
        moved = np.empty_like(second)
        moved[...] = second + np.random.default_rng(0).uniform(0.25, 0.75, second.shape)
        return replace(self, args=(self.args[0], moved, *self.args[2:]))

    def with_options(self, **options):
        return replace(self, options={**self.options, **options})

    def plans(self, **options):
        """The plan of each solver that applies."""
        return [self.explain(method=method, **options) for method in self.explain(**options).candidates]

    def tolerance(self, plan):
        if plan._solver.direct:
            return self.post_error
        dtype = as_tuple(self.expected)[0].dtype
        return self.post_error + self.post_gain * TOLERANCE.get(dtype.name, 2**-7)

    def hold(self, result, plan):
        """Compare a result with the reference."""
        assert_equal(result, self.expected, self.tolerance(plan), (self, plan))
        spoil(result)

    def check(self, configs=0, fractions=True, **options):
        """Hold each solver, and `configs` of its other configs, to the reference."""
        for plan in self.plans(**options):
            self.hold(self.run(method=plan.method, **options), plan)
            dtype = as_tuple(self.expected)[0].dtype
            is_twinned = fractions and plan.method.startswith("winograd") and dtype.kind not in "iu"
            call = self.fractional if is_twinned else self
            if call is not self:
                call.expected = call.expected.astype(dtype) if "out" in options else call.expected
                call.hold(call.run(method=plan.method, **options), plan)
            for config in other_configs(plan, configs, np.random.default_rng(plan.flops)) if configs else ():
                with forced(plan, config):
                    call.hold(call.run(method=plan.method, **options), plan)


def case(
    name, channels, size, kernel, *, batch=1, dtype="float32", order="nchw", bias=True, seed=0, **options
):
    """A call on small integers. `channels` has the inputs and the outputs of one group.

    `order` is "nchw", "nhwc" (with ``channels_last``), or "view" (NCHW axes on NHWC memory).
    """
    rng, groups = np.random.default_rng(seed), options.get("groups", 1)
    inputs, outputs = channels
    options = {**options, "channels_last": order == "nhwc"}

    def image(shape):
        array = integers(rng, shape, dtype)
        return channels_inner(array) if order == "view" else array

    x = image((batch, *size, groups * inputs) if order == "nhwc" else (batch, groups * inputs, *size))
    w_shape = (groups * inputs, outputs) if name == "conv_transpose" else (groups * outputs, inputs)
    w = integers(rng, (*w_shape, *kernel), dtype)
    if name in FORWARD:
        return Case(name, (x, w, integers(rng, groups * outputs, dtype) if bias else None), options)
    dy = image(result_shape(x.shape, w.shape, options))
    return Case(name, (dy, w, x.shape) if name == "conv_backward_data" else (x, dy, w.shape), options)


def result_shape(x_shape, w_shape, options):
    """That of `conv`, from the reference on an empty batch."""
    y = reference.conv(np.empty((0, *x_shape[1:])), np.zeros(w_shape), **options)
    return (x_shape[0], *y.shape[1:])


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _random_channels(rng):
    """Groups, and the inputs and outputs of each."""
    few, many = rng.integers(1, 6, 2).tolist(), rng.integers(1, 70, 2).tolist()
    return pick(
        rng,
        (1, many),
        (1, (few[0], many[1])),
        (1, (many[0], few[1])),
        (1, few),
        (many[0], (1, pick(rng, 1, 1, 1, 2, 3))),
        (few[0] + 1, (1, few[1])),
        (int(rng.integers(2, 12)), (int(rng.integers(1, 10)), int(rng.integers(1, 20)))),
        (int(rng.integers(2, 12)), (pick(rng, 2, 4, 8),) * 2),
    )


def _random_axis(rng, rank, classic):
    """The size, kernel, stride, dilation and padding of one axis."""
    kernel = 3 if classic else pick(rng, *(1, 1, 2, 3, 3, 4, 5, 7, 9, 12, 33)[: (11, 9, 6)[rank - 1]])
    stride = 1 if classic else pick(rng, 1, 1, 1, 2, 2, 3, 5)
    dilation = pick(rng, 1, 1, 1, 1, 2, 3)
    pads = pick(rng, (0, 0), (kernel // 2,) * 2, tuple(rng.integers(0, 6, 2).tolist()))
    least = max((kernel - 1) * dilation + 1 - sum(pads), 1)
    more = int(rng.integers(0, (150, 26, 7)[rank - 1])) * pick(rng, 0, *[1] * 9)
    return least + more, kernel, stride, dilation, pads


def random_case(rng, name, dtype=None):
    """Any geometry, with more weight on what special solvers take."""
    rank, classic = pick(rng, 1, 2, 2, 2, 3), rng.random() < 0.2
    size, kernel, stride, dilation, pads = zip(
        *(_random_axis(rng, rank, classic) for _ in range(rank)), strict=True
    )
    groups, channels = _random_channels(rng)
    padding = pick(rng, *[pads] * 9, "same", "causal", "full")
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if name == "conv_transpose":
        options["output_padding"] = [
            int(rng.integers(max(pair))) for pair in zip(stride, dilation, strict=True)
        ]
        size = [
            max(n // s, 2 + max(0, sum(p) - (k - 1) * d, (k - 1) * d * (padding == "full")) // s)
            for n, k, s, d, p in zip(size, kernel, stride, dilation, pads, strict=True)
        ]
    else:
        options["padding_mode"] = pick(rng, *["zeros"] * 5, *MODES)
    return case(
        name,
        channels,
        size,
        kernel,
        batch=pick(rng, 1, 1, 2, 3),
        dtype=dtype or pick(rng, "float32", "float32", "float64"),
        order=pick(rng, "nchw", "nchw", "nhwc", "view"),
        bias=rng.random() < 0.7,
        seed=rng.integers(1 << 32),
        **options,
    )


#: One layer for each family of solvers and of special paths: channels, size, kernel and options.
LAYERS = {
    "dense": ((19, 37), (13, 18), (3, 3), {"padding": 1}),
    "few outputs": ((9, 1), (7, 23), (3, 3), {"padding": 1}),
    "groups of four": ((4, 4), (9, 12), (3, 3), {"padding": 1, "groups": 9}),
    "pointwise": ((40, 24), (6, 11), (1, 1), {}),
    "strided": ((3, 20), (17, 21), (5, 4), {"stride": 2, "padding": 2}),
    "gapped": ((5, 6), (9, 10), (2, 1), {"stride": 3}),
    "depthwise": ((1, 1), (12, 23), (3, 3), {"padding": 1, "groups": 21}),
    "grouped": ((4, 4), (9, 10), (3, 3), {"padding": 1, "stride": 2, "groups": 6}),
    "long": ((2, 2), (300,), (64,), {"padding": "causal"}),
    "volume": ((8, 17), (5, 6, 9), (3, 3, 3), {"padding": 1}),
}


def layer_case(name, layer, batch=2, **options):
    channels, size, kernel, own = LAYERS[layer]
    return case(name, channels, size, kernel, batch=batch, **{**own, **options})
