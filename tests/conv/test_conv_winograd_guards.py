"""On Winograd each output's error follows its own window, and ordinary data keeps the transforms."""

import numpy as np
import pytest
from support.convolutions import PASSES, channels_inner, pick
from support.hard_data import INPUTS, OWN_WINDOW, WEIGHTS, drawn, hole, own_window_error, summed_directly

import fastconv as fc
from fastconv import reference

#: Kernel, stride and dilation.
GEOMETRIES = [
    *[((3, 3), 1, 1)] * 3,
    *[((2, 2), 1, 1), ((5, 5), 1, 1), ((4, 4), 2, 1), ((3, 3), 2, 1), ((3, 3), 1, 2), ((7, 1), 1, 1)],
    *[((3,), 1, 1), ((7,), 1, 3), ((2,), 1, 4), ((16,), 8, 1), ((3, 3, 3), 1, 1)],
]
METHODS = ("auto", "winograd_4", "winograd_2")


def random_pass(rng, name, geometry, channels, dtype="float32"):
    """Arrays of zeros, with any shape that follows them, and the options."""
    kernel, stride, dilation = geometry
    size, groups = ((120,), (18, 21), (4, 9, 10))[len(kernel) - 1], pick(rng, 1, 1, 2)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = [(taps // 2, taps // 3) for taps in kernel]
    if name != "conv_transpose":
        options["padding_mode"] = pick(rng, "zeros", "zeros", "reflect", "circular")
    order = pick(rng, np.asarray, channels_inner)
    x, w = (
        np.zeros((1, groups * channels[0], *size), dtype),
        np.zeros((groups * channels[1], channels[0], *kernel), dtype),
    )
    x, dy = order(x), order(fc.conv(x, w, method="direct", **options))
    arguments = ((x, w), (dy, w), (dy, w, x.shape), (x, dy, w.shape))
    return arguments[PASSES.index(name)], options


def hold_to_the_rule(rng, name, first, second):
    dtype = pick(rng, "float32", "float32", "float64")
    channels = pick(rng, 8, 16, 19, 40), pick(rng, 8, 16, 21)
    (a, b, *shape), options = random_pass(rng, name, pick(rng, *GEOMETRIES), channels, dtype)
    a, b = drawn(rng, a, first), drawn(rng, b, second)
    if float(np.abs(a).max()) * float(np.abs(b).max()) > 1e33:  # the right result would overflow
        a /= np.abs(a).max()
    for method in fc.explain(getattr(fc, name), a, b, *shape, **options).candidates:
        if method.startswith("winograd"):
            error = own_window_error(name, a, b, *shape, method=method, **options)
            assert error <= OWN_WINDOW[dtype], (method, a.shape, b.shape, options, first, second)


@pytest.mark.parametrize("change", INPUTS, ids=lambda change: change.__name__)
@pytest.mark.parametrize("name", PASSES)
def test_errors_follow_their_own_window_on_hard_inputs(isa, name, change):
    rng = np.random.default_rng([PASSES.index(name), INPUTS.index(change)])
    others = INPUTS if name == "conv_backward_weights" else WEIGHTS
    for other in (others[0], others[0], pick(rng, *others), pick(rng, *others)):
        hold_to_the_rule(rng, name, change, other)
        if others is INPUTS:
            hold_to_the_rule(rng, name, other, change)


@pytest.mark.parametrize("change", WEIGHTS, ids=lambda change: change.__name__)
@pytest.mark.parametrize("name", PASSES[:3])
def test_errors_follow_their_own_window_on_hard_weights(isa, name, change):
    rng = np.random.default_rng([PASSES.index(name), WEIGHTS.index(change), 1])
    for _ in range(6):
        hold_to_the_rule(rng, name, pick(rng, *INPUTS), change)


@pytest.mark.parametrize("geometry", GEOMETRIES[2:], ids=str)
@pytest.mark.parametrize("name", PASSES)
def test_ordinary_data_keeps_the_transforms(isa, name, geometry, rng):
    (a, b, *shape), options = random_pass(rng, name, geometry, (48, 48))
    a[...], b[...] = np.maximum(rng.standard_normal(a.shape), 0), rng.standard_normal(b.shape)
    before = summed_directly()
    result = getattr(fc, name)(a, b, *shape, method="winograd_4", **options)
    assert summed_directly() - before <= 0.05 * np.size(result[0])


def test_only_the_tiles_on_the_edge_of_a_hole_are_summed_directly(rng):
    x, w = rng.standard_normal((1, 32, 64, 64), "f"), rng.standard_normal((16, 32, 3, 3), "f")
    x[:, :, 30:] = 0
    before = summed_directly()
    y = fc.conv(x, w, np.full(16, 0.5, "f"), padding=1, method="winograd_4")
    assert summed_directly() - before == 16 * 4 * 64
    assert np.all(y[:, :, 31:] == 0.5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("weight", [1, 0.3])
class TestWindows:
    def test_a_hole_sums_to_zero(self, method, weight):
        x, w = np.ones((1, 16, 32, 32), "f"), np.full((16, 16, 3, 3), weight, "f")
        x[..., 9:22, 10:23] = 0
        for y in (fc.conv(x, w, padding=1, method=method), fc.Conv(w, padding=1, method=method)(x)):
            assert not y[..., 10:21, 11:22].any()

    def test_a_hot_pixel_stays_in_its_windows(self, method, weight):
        x, w = np.ones((1, 8, 32, 32), "f"), np.full((16, 8, 3, 3), weight, "f")
        x[0, 0, 9, 10] = 1e9
        assert fc.conv(x, w, padding=1, method=method)[0, 0, 11, 11] == pytest.approx(72 * weight, 1e-5)

    @pytest.mark.parametrize("fill", [np.finfo("f").min, 1e-42])
    def test_the_ends_of_the_range_stay_in_their_windows(self, method, weight, fill):
        x, w = np.zeros((1, 16, 16, 16), "f"), np.full((16, 16, 3, 3), weight * 1e-3 / abs(fill) ** 0.5, "f")
        x[..., 5:9, 6:11] = fill
        with fc.config_context(flush_denormals=False):
            assert own_window_error("conv", x, w, padding=1, method=method) < 1e-5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", PASSES)
def test_whole_numbers_give_whole_numbers(name, method, rng):
    (a, b, *shape), options = random_pass(rng, name, GEOMETRIES[0], (16, 16))
    a[...] = rng.integers(0, 256, a.shape)
    for low, high in ((0, 2), (1, 9)):
        b[...] = rng.integers(low, high, b.shape)
        assert own_window_error(name, a, b, *shape, method=method, **options) == 0


def test_one_whole_channel_has_a_whole_weight_gradient(rng):
    x, dy = rng.standard_normal((2, 1, 32, 20, 20), "f")
    x[:, 3], dy[:, 20] = rng.integers(1, 9, (2, 20, 20))
    dw, _ = fc.conv_backward_weights(x, dy, (32, 32, 3, 3), padding=1, method="winograd_4")
    assert np.array_equal(dw[20, 3], reference.conv_backward_weights(x, dy, dw.shape, padding=1)[0][20, 3])


@pytest.mark.parametrize("method", METHODS)
def test_disjoint_supports_have_a_weight_gradient_of_zero(method, rng):
    x, dy = rng.standard_normal((2, 2, 32, 24, 24), "f")
    x[:, 5, :, 10:] = dy[:, 7, :, :10] = 0
    dw, _ = fc.conv_backward_weights(x, dy, (32, 32, 3, 3), padding=1, method=method)
    assert not dw[7, 5, :, 1:].any()
    assert dw[7, 5, :, 0].all()


@pytest.mark.parametrize("method", METHODS[:2])
def test_values_under_masked_taps_have_no_effect(method, rng):
    """The weights change in place, under a call that has run with ordinary ones."""
    x, w = rng.standard_normal((1, 32, 24, 24), "f"), rng.standard_normal((32, 32, 5, 5), "f")
    fc.conv(x, w, padding=2, method=method)
    w[:, :, 3:] = w[:, :, 2, 2:] = 0
    y = fc.conv(x, w, padding=2, method=method)
    x[:, :, 14:] *= 5
    assert np.array_equal(fc.conv(x, w, padding=2, method=method)[:, :, :14], y[:, :, :14])


@pytest.mark.parametrize("method", METHODS)
def test_a_causal_layer_has_no_gradient_on_later_steps(method, rng):
    dy, w = np.zeros((1, 64, 200), "f"), rng.standard_normal((64, 64, 3), "f")
    dy[..., 101] = 1
    dx = fc.conv_backward_data(dy, w, dy.shape, padding="causal", method=method)
    assert np.flatnonzero(dx.any(axis=(0, 1))).tolist() == [99, 100, 101]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_chains_and_streams_keep_silence(dtype, rng):
    x, w = rng.standard_normal((1, 32, 3000)).astype(dtype), rng.standard_normal((32, 32, 3)).astype(dtype)
    x[..., 1001:2002] = 0
    layer = fc.Conv(w, padding="causal", method="winograd_4")
    first, state = layer.stream(x[..., :1500])
    assert not np.concatenate([first, layer.stream(x[..., 1500:], state)[0]], -1)[..., 1003:2002].any()
    y = fc.Chain([layer, layer])(x)
    assert np.array_equal(y, layer(layer(x)))
    assert not y[..., 1005:2002].any()


@pytest.mark.parametrize("name", PASSES)
def test_the_guards_give_the_same_bits_on_any_number_of_threads(name, rng):
    x, dy = (channels_inner(a) for a in rng.standard_normal((2, 2, 48, 40, 44), "f"))
    w = rng.standard_normal((48, 48, 3, 3), "f")
    for array in (x, dy):
        hole(rng, array)
        array[0, rng.integers(48), 17, 23] = 1e6
    arguments = ((x, w), (dy, w), (dy, w, x.shape), (x, dy, w.shape))[PASSES.index(name)]
    results = [getattr(fc, name)(*arguments, padding=1, method="winograd_4", workers=n) for n in (1, 2, 7)]
    assert all(np.array_equal(result[0], results[0][0]) for result in results)


def test_post_ops_reach_tiles_of_every_kind(isa, rng):
    x, w = rng.standard_normal((2, 22, 30, 19), "f"), rng.standard_normal((70, 19, 3, 3), "f")
    x[:, 6:, 11:] = 0
    addend, bias = rng.standard_normal((2, 22, 30, 70), "f"), rng.standard_normal(70, "f")
    options = {"padding": 1, "channels_last": True, "post": [fc.ops.add(addend), "relu"]}
    y = fc.conv(x, w, bias, method="winograd_4", **options)
    np.testing.assert_allclose(y, reference.conv(x, w, bias, **options), atol=1e-3)


@pytest.mark.parametrize("kind", [fc.Conv, fc.ConvTranspose])
def test_a_layer_whose_weights_are_unfit_is_planned_on_a_direct_solver(kind, rng):
    x, w = rng.standard_normal((1, 28, 28, 64), "f"), rng.standard_normal((64, 64, 3, 3), "f")

    def method(w, **options):
        return fc.explain(kind(w, padding=1, channels_last=True, **options), x).method

    assert method(w).startswith("winograd")
    assert method(np.rint(9 * w)) == method(np.triu(w)) == method(w, method="direct")
    assert method(np.triu(w), method="winograd_4") == "winograd_4"
