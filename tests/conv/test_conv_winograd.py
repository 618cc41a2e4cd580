"""Winograd's solvers on kernels of every length, strided and dilated."""

import numpy as np
import pytest
from support.convolutions import PASSES, assert_equal, case, forced, other_configs

import fastconv as fc
from fastconv import reference

#: Kernel, stride and dilation: each count of taps, parts by phase and by chunk, and axes left as they are.
GEOMETRIES = [
    ((2, 2), 1, 1),
    ((4, 5), 1, 1),
    ((5, 2), 1, (2, 3)),
    ((3, 1), 1, 2),
    ((1, 7), 1, 1),
    ((7, 1), (1, 2), 1),
    ((7, 11), 1, 1),
    ((3, 3), 2, 1),
    ((4, 4), 2, 1),
    ((5, 10), 2, 1),
    ((2, 7), 3, 1),
    ((3, 5), (4, 2), (2, 3)),
    ((2,), 1, 16),
    ((11,), 1, 3),
    ((16,), 8, 1),
    ((2, 4, 3), (2, 1, 1), 1),
]


def layer(name, geometry, channels=(19, 21), **options):
    kernel, stride, dilation = geometry
    size = (5, 19, 26)[-len(kernel) :] if len(kernel) > 1 else (90,)
    size = [max(4, n // 2) for n in size] if name == "conv_transpose" else size
    padding = [(taps // 2, taps // 3) for taps in kernel]
    return case(
        name, channels, size, kernel, batch=2, stride=stride, dilation=dilation, padding=padding, **options
    ).fractional


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("name", PASSES)
def test_any_kernel_matches_the_reference(isa, name, geometry):
    for options in (
        {"order": "nhwc"},
        {"order": "nchw", "channels": (5, 9), "groups": 2, "dtype": "float64"},
    ):
        call = layer(name, geometry, **options)
        plans = [plan for plan in call.plans() if plan.method.startswith("winograd")]
        assert plans
        for plan in plans:
            call.hold(call.run(method=plan.method), plan)
            for config in other_configs(plan, 2, np.random.default_rng(0)):
                with forced(plan, config):
                    call.hold(call.run(method=plan.method), plan)


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_a_nan_stays_in_its_windows_although_parts_are_filled_with_zeros(isa, geometry):
    call = layer("conv", geometry, order="nhwc")
    x = call.args[0]
    x.reshape(-1)[np.random.default_rng(0).integers(x.size, size=4)] = np.nan
    y, expected = call.run(method="winograd_4"), reference.conv(*call.args, **call.options)
    assert np.array_equal(np.isnan(y), np.isnan(expected))
    assert_equal(np.nan_to_num(y), np.nan_to_num(expected), 5e-5)


@pytest.mark.parametrize("order", ["nchw", "nhwc"])
def test_input_that_no_window_holds_adds_no_error(order):
    call = case("conv", (16, 16), (12, 12), (5, 5), stride=2, order=order).fractional
    image = call.args[0] if order == "nchw" else np.moveaxis(call.args[0], -1, 1)
    image[:, :, -1], image[..., -1] = 1e30, 1e30
    call.hold(call.run(method="winograd_4"), call.explain(method="winograd_4"))


@pytest.mark.parametrize("taps", [2, 3, 4, 5, 7])
@pytest.mark.parametrize("mean", [0, 1])
def test_rounding_stays_well_within_the_promise(taps, mean):
    rng = np.random.default_rng(taps)
    x = rng.standard_normal((1, 256, 16, 16), "f") + mean
    w = rng.standard_normal((16, 256, taps, taps), "f")
    exact = fc.conv(x.astype("d"), w.astype("d"), method="direct")
    assert np.abs(fc.conv(x, w, method="winograd_4") - exact).max() < 2e-5 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("channels", "dtype", "applies"), [(512, "f", True), (4096, "f", False), (4096, "d", True)]
)
def test_sums_that_would_round_beyond_the_promise_are_declined(channels, dtype, applies):
    x, w = np.zeros((1, channels, 24, 24), dtype), np.zeros((4, channels, 8, 8), dtype)
    assert ("winograd_4" in fc.explain(fc.conv, x, w, stride=4).candidates) == applies


@pytest.mark.parametrize("method", ["winograd_2", "winograd_4"])
def test_integers_that_are_summed_exactly_are_declined(method):
    x, w = np.ones((1, 8, 12, 12), np.int32), np.ones((8, 8, 3, 3), np.int32)
    with pytest.raises(ValueError, match="summed exactly"):
        fc.conv(x, w, dtype=np.int64, method=method)
