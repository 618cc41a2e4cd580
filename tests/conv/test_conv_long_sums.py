"""Long sums of one sign, where a single chain of float32 additions drifts."""

import numpy as np
import pytest
from support.convolutions import PASSES, as_tuple, case

import fastconv as fc

TENTH = float(np.float32(0.1))
#: Channels, size, kernel and options.
LAYERS = [
    ((1, 1), (310, 310), (301, 301), {}),
    ((1, 1), (400_020,), (400_000,), {}),
    ((1, 1), (100, 118), (97, 99), {"groups": 17, "padding": 2}),
    ((4, 4), (60, 7, 8), (59, 7, 7), {"groups": 4}),
    ((4, 1), (66, 66), (64, 64), {}),
    ((3, 18), (90, 90), (85, 83), {"stride": 2}),
    ((2048, 17), (4, 5), (3, 3), {"padding": 1}),
    ((8000, 16), (8, 8), (3, 3), {}),
    ((20_000, 3), (19,), (1,), {}),
    ((300_000, 2), (3,), (1,), {}),
]


def filled(call, first, second):
    call = call.changed(lambda array: np.full_like(array, first), 0)
    return call.changed(lambda array: np.full_like(array, second), 1)


def assert_near_on_every_solver(call):
    """Sums of ones are exact, so they count each output's terms."""
    tenths = filled(call, 0.1, 1)
    counts = as_tuple(filled(call, 1, 1).run(dtype="float64", method="direct"))[0]
    for plan in tenths.plans():
        result = as_tuple(tenths.run(method=plan.method))[0]
        np.testing.assert_allclose(result, TENTH * counts, rtol=4e-5, err_msg=plan.method)


def test_a_box_of_301_by_301():
    y = fc.conv(np.full((1, 310, 310), 0.1, "f"), np.ones((1, 1, 301, 301), "f"))
    np.testing.assert_allclose(y, TENTH * 301**2, rtol=1e-5)


@pytest.mark.parametrize("order", ["nchw", "nhwc"])
@pytest.mark.parametrize(("channels", "size", "kernel", "options"), LAYERS)
def test_long_kernels_and_many_channels(channels, size, kernel, options, order):
    assert_near_on_every_solver(case("conv", channels, size, kernel, order=order, bias=False, **options))


@pytest.mark.parametrize("stride", [1, 2])
def test_transposed_passes(stride):
    assert_near_on_every_solver(case("conv_transpose", (9000, 5), (3, 3), (3, 3), stride=stride, bias=False))
    assert_near_on_every_solver(case("conv_backward_data", (5, 9000), (5, 5), (3, 3), stride=stride))


def test_an_edge_that_the_padding_repeats_many_times():
    dy, w = np.full((1, 100_002), 0.1, "f"), np.ones((1, 1, 1), "f")
    dx = fc.conv_backward_data(dy, w, (1, 2), padding=50_000, padding_mode="replicate")
    np.testing.assert_allclose(dx, TENTH * 50_001, rtol=1e-6)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("kernel", [(4000,), (70, 70)])
def test_a_large_first_term_does_not_swallow_the_others(kernel, groups):
    x, w = np.ones((groups, *kernel), "f"), np.ones((groups, 1, *kernel), "f")
    x.reshape(groups, -1)[:, 0] = 2**24
    for method in fc.explain(fc.conv, x, w, groups=groups).candidates:
        y = fc.conv(x, w, groups=groups, method=method)
        np.testing.assert_allclose(y, 2**24 + w[0].size - 1, rtol=1e-4, err_msg=method)


def test_a_hot_pixel_among_many_channels():
    x, w = np.full((1, 1500, 12, 12), 0.1, "f"), np.full((16, 1500, 3, 3), 0.7, "f")
    x[0, 0, 5, 5] = 1e7
    expected = fc.conv(x, w, dtype="float64", method="direct")
    for method in fc.explain(fc.conv, x, w).candidates:
        np.testing.assert_allclose(fc.conv(x, w, method=method), expected, rtol=1e-4, err_msg=method)


def test_without_workspace():
    x, w = np.full((1, 50_000), 0.1, "f"), np.ones((1, 1, 50_000), "f")
    with fc.config_context(workspace_limit=0):
        np.testing.assert_allclose(fc.conv(x, w), TENTH * 50_000, rtol=1e-6)


def test_bfloat16_products():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x, w = np.full((1, 60_000, 4), 0.1, bfloat16), np.full((16, 60_000, 1), 0.3, bfloat16)
    for method in fc.explain(fc.conv, x, w, dtype="f").candidates:
        y = fc.conv(x, w, dtype="f", method=method)
        np.testing.assert_allclose(y, float(x.flat[0]) * float(w.flat[0]) * 60_000, rtol=4e-5, err_msg=method)


@pytest.mark.parametrize(
    ("batch", "size", "kernel"), [(64, (224, 224), (1, 2)), (1, (6_000_000,), (1,)), (300_000, (2,), (2,))]
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_gradients_over_many_pixels(batch, size, kernel, channels_last):
    output = [cells - taps + 1 for cells, taps in zip(size, kernel, strict=True)]
    shapes = [(batch, *sizes, 1) if channels_last else (batch, 1, *sizes) for sizes in (size, output)]
    x, dy = (np.full(shape, value, "f") for shape, value in zip(shapes, (1, 0.1), strict=True))
    args = x, dy, (1, 1, *kernel)
    for method in fc.explain(fc.conv_backward_weights, *args, channels_last=channels_last).candidates:
        for gradient in fc.conv_backward_weights(*args, channels_last=channels_last, method=method):
            np.testing.assert_allclose(gradient, TENTH * dy.size, rtol=4e-5, err_msg=method)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("order", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("channels", "size", "kernel", "options"),
    [
        ((200, 200), (9, 10), (3, 3), {"padding": 1}),
        ((70, 70), (12, 13), (5, 5), {"padding": 2, "groups": 2}),
        ((1, 1), (50, 60), (41, 43), {"padding": 9, "groups": 3}),
        ((1, 2), (700, 800), (2, 2), {}),
        ((140_000, 2), (11,), (1,), {}),
    ],
)
def test_blocks_keep_whole_numbers_exact_and_bits_the_same(name, order, channels, size, kernel, options, rng):
    call = case(name, channels, size, kernel, order=order, **options)
    noisy = call.changed(lambda array: rng.standard_normal(array.shape, "f"))
    for plan in call.plans():
        if plan._solver.direct:
            call.hold(call.run(method=plan.method), plan)
            alone, shared = (as_tuple(noisy.run(method=plan.method, workers=count)) for count in (1, 5))
            assert all(map(np.array_equal, alone, shared)), plan
