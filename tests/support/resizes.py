"""For the fuzzer: one layer or function at other sizes of its size class, and of the classes beside it."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

import fastconv as fc
from fastconv import reference
from fastconv._heuristics.size_classes import largest_like
from fastconv._planner import cache
from support import integers as bytes_cases
from support.convolutions import FORWARD, integers, result_shape


def shapes_near(draw, shape, axes):
    """Other shapes: up to three of this one's class, and one just outside it, in any order."""

    def members(axis):
        largest = largest_like(shape[axis])
        return [size for size in range(max(1, largest // 2), largest + 1) if largest_like(size) == largest]

    found = [[draw.pick(*members(i)) if i in axes else n for i, n in enumerate(shape)] for _ in range(4)]
    axis = draw.pick(*axes)
    found[0][axis] = draw.pick(members(axis)[-1] + 1, max(1, members(axis)[0] - 1))
    shapes = dict.fromkeys(tuple(found[i]) for i in draw.rng.permutation(4))
    return [other for other in shapes if other != tuple(shape)]


def image_shapes_near(draw, shape, channels_last):
    channels = len(shape) - 1 if channels_last else 1
    return shapes_near(draw, shape, [axis for axis in range(len(shape)) if axis != channels])


def resized(draw, array, shape):
    """Values of the array, in its type and its order of axes."""
    if isinstance(array, fc.Quantized):
        return fc.Quantized(resized(draw, array.values, shape), array.scale, array.zero_point, array.axis)
    result = np.empty_like(array, shape=shape)
    result[...] = draw.rng.choice(array.ravel(), shape)
    return draw.guarded(result)


def images_near(draw, x, channels_last):
    return [resized(draw, x, shape) for shape in image_shapes_near(draw, x.shape, channels_last)]


def counted(draw, function, /, *args, **options):
    """Call `function`, and count whether the programs that it had would do."""
    with mock.patch.object(cache, "lower", wraps=cache.lower) as lower:
        result = function(*args, **options)
    draw.calls += 1
    draw.resized += not lower.called
    return result


def _with_image(draw, call, shape):
    """The call whose x has that shape. Raises `ValueError` if the kernel is then too large."""
    first, second, *rest = call.args
    if not call.name.startswith("conv_backward"):
        return replace(call, args=(resized(draw, first, shape), second, *rest))
    geometry = {key: value for key, value in call.options.items() if key not in ("dtype", "workers")}
    if call.name == "conv_backward_data":
        dy = resized(draw, first, result_shape(shape, second.shape, geometry))
        return replace(call, args=(dy, second, shape))
    dy = resized(draw, second, result_shape(shape, rest[0], geometry))
    return replace(call, args=(resized(draw, first, shape), dy, *rest))


def convolution(draw, call):
    """A pass or a pool, on one solver. A size that the reference refuses must be refused too."""
    method = draw.pick("auto", *(name for name in call.explain().candidates if name != "no_workspace"))
    layer = call.layer(method=method) if call.name in FORWARD and draw.chance(0.5) else None
    has_residual = (
        call.name in FORWARD and call.expected.dtype.name in ("float32", "float64") and draw.chance(0.4)
    )
    x_shape = call.args[2] if call.name == "conv_backward_data" else call.args[0].shape
    for shape in image_shapes_near(draw, x_shape, call.options["channels_last"]):
        other = None
        try:
            other = _with_image(draw, call, shape)
            bare = other.expected
        except ValueError:
            if other is not None:
                np.testing.assert_raises(ValueError, partial(layer, other.args[0]) if layer else other.run)
            continue
        if method not in ("auto", *other.explain().candidates):
            continue
        post = {}
        if has_residual:
            post = {"post": fc.ops.add(draw.guarded(integers(draw.rng, bare.shape, bare.dtype)))}
            other = replace(other.with_options(**post), post_gain=4.0)
        if layer:
            other.hold(counted(draw, layer, other.args[0], **post), fc.explain(layer, other.args[0]))
        else:
            other.hold(counted(draw, other.run, method=method), other.explain(method=method))


def integer_convolution(draw, call):
    x, *rest = call.arrays
    options = {**call.options, "workers": draw.pick(1, 2, 3)}
    layer = (fc.Conv if call.name == "conv" else fc.ConvTranspose)(*rest, **options)
    function = draw.pick(layer, lambda x: getattr(fc, call.name)(x, *rest, **options))
    for other in images_near(draw, x, options["channels_last"]):
        try:
            expected = getattr(reference, call.name)(other, *rest, **call.options)
        except ValueError:
            np.testing.assert_raises(ValueError, function, other)
        else:
            bytes_cases.assert_same(counted(draw, function, other), expected)
