"""The kernel that packs weights into panels, as a program of one step."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.kernels import around, fenced

from fastconv._core.machine import this_machine
from fastconv._graph.values import Value
from fastconv._solvers.builder import Builder


@pytest.mark.parametrize("taps_outer", [False, True])
@pytest.mark.parametrize(
    "form", ["plain", "flipped", "transposed", "outputs last", "channels last", "shuffled"]
)
def test_each_weight_reaches_its_lane_and_filler_is_zero(variant, rng, form, taps_outer):
    vector = variant.lanes
    sizes = (1, 1), (3, 1), (2, 9), *((1, n) for n in around(vector)), *((n, 1) for n in around(vector))
    sizes += tuple((n, 3) for n in around(vector))
    orders = {"transposed": (1, 0, 2), "outputs last": (1, 2, 0), "channels last": (0, 2, 1)}
    for width, more, (channels, taps) in product((3, vector, 2 * vector), (-1, 0, 1), sizes):
        outputs, order = 2 * width + more, orders.get(form, (0, 1, 2))
        memory = fenced(rng.random(np.take((outputs, channels, taps), order)).astype(variant.dtype))
        w = memory.transpose(np.argsort(order))
        output_step, channel_step, tap_step = (step // w.itemsize for step in w.strides)
        rows = rng.permutation(outputs) if form == "shuffled" else np.arange(outputs)
        rows = np.append(rows, [-1] * (-outputs % width)).astype(np.intp).reshape(-1, width)
        tap_order = np.arange(taps)[:: -1 if form == "flipped" else 1]
        expected = np.where(rows[..., None, None] < 0, 0, w[rows][..., tap_order])
        expected = expected.transpose((0, 3, 2, 1) if taps_outer else (0, 2, 3, 1))

        lanes, packed = np.where(rows < 0, -1, rows * output_step), variant.nans(*expected.shape)
        kernel = variant.module("primitives/pack").kernel(
            lanes, tap_order * tap_step, channels, channel_step, taps_outer, 2
        )
        program = Builder.alone(this_machine(variant.isa), False)
        program.step(kernel, [Value.of(memory), Value.of(packed)], -(-len(lanes) // 2))
        program.finish()()
        assert_array_equal(packed, expected, str((width, outputs, channels, taps)))
