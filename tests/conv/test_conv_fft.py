"""The FFT solver on problems of many blocks. The tests of every solver cover it on small ones."""

import signal
import tracemalloc

import numpy as np
import pytest
from support.convolutions import FORWARD, MODES, PASSES, assert_equal, case, forced

import fastconv as fc
from fastconv import reference
from fastconv._heuristics.fft.blocks import FftConfig
from fastconv._heuristics.fft.lengths import LENGTHS
from fastconv._kernels.runtime.team import HAS_OPENMP
from fastconv._solvers.fft.forward import FftForward

#: Channels, size, kernel and options.
LAYERS = {
    "signal": ((1, 1), (5000,), (130,), {"padding": "causal"}),
    "dense": ((5, 6), (700,), (21,), {"padding": 30, "stride": 3}),
    "depthwise": ((1, 2), (50, 61), (7, 9), {"padding": (3, 11), "groups": 5}),
    "grouped": ((2, 3), (40, 45), (5, 3), {"padding": 4, "stride": (2, 1), "dilation": (1, 3), "groups": 3}),
    "columns": ((1, 1), (90, 23), (11, 1), {"stride": (1, 2)}),
    "volume": ((2, 1), (14, 15, 16), (3, 1, 4), {"padding": 2}),
}


def layer(name, kind, **options):
    channels, size, kernel, own = LAYERS[kind]
    return case(name, channels, size, kernel, batch=2, **{**own, **options})


def small_blocks(call):
    """A context in which each item is a few of the smallest useful blocks."""
    plan = call.explain(method="fft")
    spans = [plan._problem.span(axis) for axis in range(3)]
    return forced(
        plan, FftConfig(*(1 if s == 1 else next(n for n in LENGTHS if n > 1.5 * s) for s in spans), 12)
    )


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", PASSES)
def test_blocks_join_up(isa, name, kind):
    for dtype, order in (("float32", "nchw"), ("float64", "nhwc")):
        call = layer(name, kind, dtype=dtype, order=order)
        plan = call.explain(method="fft")
        call.hold(call.run(method="fft"), plan)
        with small_blocks(call):
            call.hold(call.run(method="fft"), plan)


@pytest.mark.parametrize("name", PASSES)
def test_a_block_wraps_around_only_through_zero_padding(name, rng):
    for _ in range(12):
        size, taps, stride, dilation = rng.integers((8, 2, 1, 1), (20, 9, 3, 3)).tolist()
        pads = tuple(rng.integers(0, 4 if name == "conv_transpose" else 20, 2).tolist())
        options = {"padding": (pads, (0, 1)), "stride": (stride, 1), "dilation": (dilation, 1)}
        call = case(name, (1, 2), (size + 7, 3), (taps, 1), **options)
        plan = call.explain(method="fft")
        for length in (n for n in LENGTHS if (taps - 1) * dilation < n <= 64):
            with forced(plan, FftConfig(1, length, 1, 64)):
                call.hold(call.run(method="fft"), plan)


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", [name for name in PASSES if name != "conv_transpose"])
def test_padding_modes_at_any_width(name, mode):
    for size in ((1, 2), (3, 40)):
        call = case(name, (2, 2), size, (4, 9), padding=((9, 4), (50, 23)), padding_mode=mode)
        with small_blocks(call):
            call.hold(call.run(method="fft"), call.explain(method="fft"))


@pytest.mark.parametrize("order", ["nchw", "nhwc"])
def test_post_ops_meet_their_own_operands(order, rng):
    call = layer("conv", "depthwise", order=order)
    skip = rng.standard_normal(call.expected.shape, "f")
    scale = fc.ops.linear(rng.random(10), 1)
    expected = reference.conv(*call.args, **call.options, post=[scale, fc.ops.add(skip), "relu"])
    with small_blocks(call):
        call.run(method="fft", post=[scale, fc.ops.add(skip), "relu"], out=skip)
    assert_equal(skip, expected, 5e-5)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", PASSES)
def test_a_nan_or_an_infinity_stays_in_its_windows(name, kind, rng):
    call = layer(name, kind, **({"padding_mode": "reflect"} if name == "conv" else {}))
    call.args[1][call.args[1] == 0] = 1
    call.args[0].flat[rng.integers(call.args[0].size, size=3)] = np.nan, np.inf, -np.inf
    with small_blocks(call), np.errstate(invalid="ignore"):
        assert_equal(call.run(method="fft"), call.expected, 5e-5)


@pytest.mark.parametrize("name", FORWARD)
def test_a_transform_that_overflows_is_redone(name):
    x, w = np.full((1, 1, 3000), 3e37, "f"), np.full((1, 1, 100), 1e-3, "f")
    assert_equal(getattr(fc, name)(x, w, method="fft"), getattr(reference, name)(x, w), 5e-5)


@pytest.mark.parametrize("name", PASSES)
def test_the_bits_do_not_depend_on_the_workers(name, rng):
    call = layer(name, "grouped").changed(lambda array: rng.standard_normal(array.shape, "f"))
    with small_blocks(call):
        assert call.explain(method="fft", workers=3).workers == (3 if HAS_OPENMP else 1)
        for workers in (2, 3):
            assert_equal(call.run(method="fft", workers=workers), call.run(method="fft", workers=1))


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("options", [{"padding": 7}, {"padding": "same", "stride": 2}])
def test_a_layer_serves_many_sizes_in_any_order_with_few_programs(name, options, rng):
    w, bias = rng.standard_normal((2, 2, 40), "f"), rng.standard_normal(2, "f")
    inputs = [rng.standard_normal((1, 2, 66_000 + 101 * i), "f") for i in range(12)]
    inputs[5][0, 0, 3] = np.inf
    kind = fc.Conv if name == "conv" else fc.ConvTranspose
    first, second = (kind(w, bias, **options, method="fft") for _ in range(2))
    results = [first(x) for x in inputs]
    assert first._run.__self__.count <= 4
    for x, y in list(zip(inputs, results, strict=True))[::-1]:
        assert_equal(second(x), y)
        with np.errstate(invalid="ignore"):
            expected = getattr(reference, name)(x, w, bias, **options)
        assert_equal(y, expected, 5e-5)
        assert_equal(getattr(fc, name)(x, w, bias, **options, method="fft"), expected, 5e-5)


def test_few_blocks_fit_the_very_size():
    """270 cells and 50 of padding fit one block of 320. The size class ends at 320 cells."""
    conv = fc.Conv(np.ones((1, 1, 101, 101), "f"), padding="same", method="fft")
    assert fc.explain(conv, np.ones((1, 1, 270, 270), "f")).config[:3] == (1, 320, 320)


def test_size_classes_share_a_layers_spectra(monkeypatch):
    conv, packs, pack = fc.Conv(np.ones((1, 1, 200), "f"), method="fft"), [], FftForward._pack
    monkeypatch.setattr(FftForward, "_pack", lambda *args: packs.append(pack(*args)))
    inputs = [np.ones((1, 1, size), "f") for size in (200_000, 300_000, 400_000, 500_000, 600_000)]
    for x in inputs * 2:
        assert (conv(x) == 200).all()
    assert len(packs) == len({fc.explain(conv, x).config[:3] for x in inputs}) < len(inputs)


def test_a_long_weight_gradient_keeps_its_accuracy():
    x, dy = np.full((1, 1, 3_000_063), 0.1, "f"), np.full((1, 1, 3_000_000), 0.7, "f")
    dw, dbias = fc.conv_backward_weights(x, dy, (1, 1, 64), method="fft")
    np.testing.assert_allclose(dw, 210_000, rtol=1e-5)
    np.testing.assert_allclose(dbias, 2_100_000, rtol=1e-6)


def test_auto_takes_it_for_long_kernels_only():
    def method(size, kernel, channels=1, dtype="f", **options):
        x, w = np.empty((1, channels, *size), dtype), np.empty((channels, channels, *kernel), "f")
        return fc.explain(fc.conv, x, w, **options).method

    assert method((1 << 20,), (8192,)) == method((1500, 1500), (101, 101)) == "fft"
    assert "fft" not in (method((1 << 20,), (31,)), method((500, 500), (7, 7)), method((56, 56), (3, 3), 64))
    assert "fft" not in (
        method((1 << 20,), (8192,), method="direct"),
        method((1 << 20,), (8192,), dtype="i2"),
    )


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize(("rank", "least", "most"), [(1, 20_000, 3_000_000), (2, 150, 2000), (3, 24, 160)])
def test_no_huge_kernel_gets_blocks_that_are_nearly_all_overlap(rank, least, most, dtype):
    for taps in np.geomspace(least, most, 60).astype(int).tolist():
        x, w = (np.broadcast_to(np.zeros((), dtype), (1, 1, *[size] * rank)) for size in (8 * taps, taps))
        plan = fc.explain(fc.conv, x, w)
        assert plan.method == "fft"
        assert min(plan.config[3 - rank : 3]) >= 1.2 * taps


@pytest.mark.parametrize("limit", [None, 1 << 20])
@pytest.mark.parametrize(("size", "kernel"), [((900, 1000), (33, 33)), ((900_000,), (3000,))])
def test_memory_stays_within_the_planned_workspace(size, kernel, limit):
    x, conv = np.ones((1, 1, *size), "f"), fc.Conv(np.ones((1, 1, *kernel), "f"), method="fft")
    with fc.config_context(workspace_limit=limit):
        y = conv(x)
        tracemalloc.start()
        conv(x, out=y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak <= fc.explain(conv, x).workspace_bytes <= (limit or 32 << 20)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_it_between_blocks(monkeypatch):
    call, started, transformed = layer("conv", "depthwise"), [], FftForward._transformed

    def interrupted(*args):
        started.append(None)
        if len(started) == 2:
            signal.raise_signal(signal.SIGINT)
        return transformed(*args)

    monkeypatch.setattr(FftForward, "_transformed", interrupted)
    with small_blocks(call):
        with pytest.raises(KeyboardInterrupt):
            call.run(method="fft", workers=1)
        assert len(started) == 2
        assert_equal(call.run(method="fft"), call.expected, 5e-5)
