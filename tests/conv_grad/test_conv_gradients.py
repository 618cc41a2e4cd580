"""The gradients against finite differences and PyTorch, and `conv_transpose` against its plain loop."""

import numpy as np
import pytest
from support.convolutions import (
    LAYERS,
    MODES,
    Case,
    assert_equal,
    case,
    integers,
    layer_case,
    random_case,
)

import fastconv as fc


def gradients(x, w, dy, **options):
    dx = fc.conv_backward_data(dy, w, x.shape, **options)
    return dx, *fc.conv_backward_weights(x, dy, w.shape, **options)


def test_gradients_are_exactly_the_adjoints_of_conv(isa):
    rng = np.random.default_rng(list(isa.encode()))
    for _ in range(25):
        call = random_case(rng, "conv", "float64").with_options(method="direct")
        x, w, _ = call.args
        y = fc.conv(x, w, **call.options)
        dy = integers(rng, y.shape, "float64")
        dx, dw, dbias = gradients(x, w, dy, **call.options)
        assert (y * dy).sum() == (x * dx).sum() == (w * dw).sum(), call
        assert dbias.sum() == dy.sum()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [((2, 3), 1), ((1, 2), 3)], ids=["dense", "depthwise"])
def test_gradients_match_finite_differences(rng, mode, shape):
    options = {"stride": (2, 1), "dilation": (1, 2), "padding": ((1, 2), (3, 0)), "padding_mode": mode}
    call = case("conv", shape[0], (5, 4), (3, 2), groups=shape[1], batch=2, **options)
    args = [rng.standard_normal(array.shape) for array in call.args]
    dy = fc.conv(*args, **call.options)

    def loss():
        return (fc.conv(*args, **call.options) ** 2).sum() / 2

    for array, gradient in zip(args, gradients(*args[:2], dy, **call.options), strict=True):
        for index in np.ndindex(array.shape):
            array[index] += 1e-5
            above = loss()
            array[index] -= 2e-5
            below = loss()
            array[index] += 1e-5
            assert gradient[index] == pytest.approx((above - below) / 2e-5, rel=1e-6, abs=1e-6)


def with_normal_values(call, rng):
    return call.changed(lambda array: rng.standard_normal(array.shape).astype(array.dtype))


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "long"])
@pytest.mark.parametrize("mode", MODES[:4])
def test_all_three_passes_match_pytorch(rng, layer, mode):
    torch = pytest.importorskip("torch")
    call = with_normal_values(layer_case("conv", layer, padding_mode=mode), rng)
    x, w, bias = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in call.args)
    rank, options = w.ndim - 2, LAYERS[layer][3]
    pads = [options.get("padding", 0)] * 2 * rank
    padded = torch.nn.functional.pad(x, pads, "constant" if mode == "zeros" else mode)
    y = getattr(torch, f"conv{rank}d")(padded, w, bias, **{**options, "padding": 0})
    dy = rng.standard_normal(y.shape, np.float32)
    y.backward(torch.from_numpy(dy).double())
    expected = tuple(tensor.detach().float().numpy() for tensor in (y, x.grad, w.grad, bias.grad))
    assert_equal((call.run(), *gradients(*call.args[:2], dy, **call.options)), expected, 5e-5)


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "long"])
def test_conv_transpose_matches_pytorch(rng, layer):
    torch = pytest.importorskip("torch")
    options = {**LAYERS[layer][3], "dilation": 2, "output_padding": 1}
    call = with_normal_values(layer_case("conv_transpose", layer, **options), rng)
    tensors = [torch.from_numpy(array) for array in call.args]
    y = getattr(torch, f"conv_transpose{tensors[1].ndim - 2}d")(*tensors, **options)
    assert_equal(fc.conv_transpose(*tensors, **options), y.numpy(), 5e-5)


def transposed_by_loop(x, w, stride, dilation, padding, output_padding, groups):
    """Each cell of x adds a copy of the kernel to the result."""
    stride, dilation, (before, after) = np.array(stride), np.array(dilation), np.transpose(padding)
    inputs, outputs = len(w) // groups, w.shape[1]
    size = (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1
    size += output_padding - before - after
    y = np.zeros((len(x), groups * outputs, *size), x.dtype)
    for channel, *cell in np.ndindex(x.shape[1:]):
        group = slice(channel // inputs * outputs, (channel // inputs + 1) * outputs)
        for tap in np.ndindex(w.shape[2:]):
            at = cell * stride + tap * dilation - before
            if (at >= 0).all() and (at < size).all():
                y[:, group, *at] += np.outer(x[:, channel, *cell], w[channel, :, *tap])
    return y


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_matches_its_plain_loop(seed):
    rng = np.random.default_rng(seed)
    rank, groups = 1 + seed % 3, 1 + seed % 2
    stride, dilation, kernel = rng.integers(1, 4, (3, rank))
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": rng.integers(0, 2, (rank, 2)),
        "output_padding": rng.integers(0, np.maximum(stride, dilation)),
        "groups": groups,
    }
    x, w = integers(rng, (2, 2 * groups, *[3] * rank)), integers(rng, (2 * groups, 3, *kernel))
    call = Case("conv_transpose", (x, w), options)
    call.expected = transposed_by_loop(x, w, **options)
    call.check()


@pytest.mark.parametrize(("kernel", "stride"), [(4, 2), (3, 2), (2, 3), (5, 1)])
def test_transposed_same_is_the_adjoint_of_same_and_causal_never_looks_ahead(rng, kernel, stride):
    x, w = integers(rng, (1, 2, 7)), integers(rng, (2, 3, kernel))
    adjoint = fc.conv_backward_data(x, w, (1, 3, 7 * stride), stride=stride, padding="same")
    assert_equal(fc.conv_transpose(x, w, stride=stride, padding="same"), adjoint)
    whole = fc.conv_transpose(x, w, stride=stride, padding="causal")
    assert whole.shape == adjoint.shape
    assert_equal(fc.conv_transpose(x[..., :4], w, stride=stride, padding="causal"), whole[..., : 4 * stride])


@pytest.mark.parametrize("layer", ["dense", "depthwise", "strided"])
def test_the_weight_gradient_s_workspace_stops_growing_with_the_batch(layer):
    call = layer_case("conv_backward_weights", layer, batch=1)
    x, dy, w_shape = call.args

    def workspace(batch, method):
        arrays = [np.broadcast_to(array, (batch, *array.shape[1:])) for array in (x, dy)]
        plan = fc.explain(
            fc.conv_backward_weights, *arrays, w_shape, **call.options, method=method, workers=1
        )
        return plan.workspace_bytes

    for method in call.explain().candidates:
        # The FFT's is in limits.md. Winograd's grows with the caches and the lanes.
        most = 16 * 4 * np.prod(w_shape) + {"fft": 12e6, "winograd_4": 6e6}.get(method, 4e6)
        assert workspace(100_000, method) <= 1.1 * workspace(10_000, method) < most


@pytest.mark.parametrize(
    ("option", "expected"), [("stride", np.ones((3, 3))), ("dilation", np.diag([0, 16, 0]))]
)
def test_a_depthwise_weight_gradient_takes_a_vast_stride_or_dilation(option, expected):
    """Only one window, or only the middle tap, is not on padding."""
    x, w = np.ones((1, 4, 4, 16), "f"), np.ones((16, 1, 3, 3), "f")
    options = {option: 1 << 37, "padding": 1 << 37, "groups": 16, "channels_last": True}
    dy = np.ones_like(fc.conv(x, w, **options))
    dw, _ = fc.conv_backward_weights(x, dy, w.shape, method="depthwise_channels", **options)
    assert np.array_equal(dw, w * expected)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", [(0, 0), (1, 1), (0, 1), (1, 0), (2, 2)])
def test_square_depthwise_kernels_on_lines_of_any_length(stride, padding, isa, rng):
    options = {"stride": stride, "padding": ((1, 2), padding), "groups": 19, "channels_last": True}
    for width in (3, 4, 5, 8, 33, 34):
        x = integers(rng, (2, 4, width, 19), "float32")
        dy = integers(rng, fc.conv(x, np.ones((19, 1, 3, 3)), **options).shape, "float32")
        found = fc.conv_backward_weights(x, dy, (19, 1, 3, 3), method="depthwise_channels", **options)
        expected = fc.reference.conv_backward_weights(x, dy, (19, 1, 3, 3), **options)
        for pair in zip(found, expected, strict=True):
            np.testing.assert_array_equal(*pair)
