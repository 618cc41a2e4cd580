"""The reference convolutions and pools, against PyTorch and values worked out from the definitions."""

import ast
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.closeness import assert_strictly_close

from fastconv import reference

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap", "symmetric": "symmetric"}


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def small_integers(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float64)


def random_geometry(rng):
    axes, groups = int(rng.integers(1, 4)), int(rng.integers(1, 4))
    kernel, stride, dilation = rng.integers(1, 4, (3, axes))
    options = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": groups}
    return kernel, dilation * (kernel - 1) + 1, options


def run_in_layout(rng, function, x, dy, *args, **options):
    """Run under vjp in a random layout, and return the result and the gradients channels first."""
    batched = len(x) > 1 or rng.random() < 0.5
    last = bool(rng.random() < 0.5)

    def there(a):
        a = np.moveaxis(a, 1, -1) if last else a
        return a if batched else a[0]

    def back(a):
        a = a if batched else a[None]
        return np.moveaxis(a, -1, 1) if last else a

    options["channels_last"] = last
    y, backward = reference.vjp(function, there(x), *args, **options)
    dx, *others = backward(there(dy))
    assert_array_equal(function(there(x), *args, **options), y)
    if function is reference.conv:
        w = args[0]
        assert_array_equal(reference.conv_backward_data(there(dy), w, there(x).shape, **options), dx)
        np.testing.assert_equal(
            list(reference.conv_backward_weights(there(x), there(dy), w.shape, **options)), others
        )
    return [back(y), back(dx), *others]


def run_torch(torch, rng, function, *arrays):
    """Return a random dy, and a list of the result and the gradients."""
    leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
    y = function(*leaves)
    dy = small_integers(rng, *y.shape)
    y.backward(torch.tensor(dy))
    return dy, [y.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]


@pytest.mark.parametrize("mode", ["zeros", *NUMPY_MODES])
@pytest.mark.parametrize("seed", range(12))
def test_conv_and_its_gradients_match_pytorch(torch, seed, mode):
    rng = np.random.default_rng([seed, len(mode)])
    kernel, span, options = random_geometry(rng)
    pads = rng.integers(0, 7, (len(kernel), 2))
    sizes = np.maximum(span - pads.sum(axis=1), 1) + rng.integers(0, 4, len(kernel))
    w = small_integers(rng, options["groups"] * rng.integers(1, 4), rng.integers(1, 4), *kernel)
    x = small_integers(rng, rng.integers(1, 3), options["groups"] * w.shape[1], *sizes)
    bias = small_integers(rng, len(w))

    def peer(x, w, bias):
        if mode == "zeros":
            x = torch.nn.functional.pad(x, pads[::-1].ravel().tolist())
        else:
            for axis, (size, pair) in enumerate(zip(sizes, pads, strict=True), start=2):
                x = x.index_select(axis, torch.tensor(np.pad(np.arange(size), pair, NUMPY_MODES[mode])))
        return getattr(torch, f"conv{len(kernel)}d")(x, w, bias, **options)

    dy, expected = run_torch(torch, rng, peer, x, w, bias)
    got = run_in_layout(
        rng, reference.conv, x, dy, w, bias, padding=pads.tolist(), padding_mode=mode, **options
    )
    np.testing.assert_equal(got, expected)


@pytest.mark.parametrize("seed", range(40))
def test_conv_transpose_and_its_gradients_match_pytorch(torch, seed):
    rng = np.random.default_rng(seed)
    kernel, span, options = random_geometry(rng)
    options["padding"] = rng.integers(0, span // 2 + 1).tolist()
    options["output_padding"] = rng.integers(0, np.maximum(options["stride"], options["dilation"])).tolist()
    w = small_integers(rng, options["groups"] * rng.integers(1, 4), rng.integers(1, 4), *kernel)
    x = small_integers(rng, rng.integers(1, 3), len(w), *rng.integers(2, 5, len(kernel)))
    bias = small_integers(rng, options["groups"] * w.shape[1])
    peer = getattr(torch, f"conv_transpose{len(kernel)}d")
    dy, expected = run_torch(torch, rng, lambda *leaves: peer(*leaves, **options), x, w, bias)
    np.testing.assert_equal(run_in_layout(rng, reference.conv_transpose, x, dy, w, bias, **options), expected)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("seed", range(15))
def test_pools_and_their_gradients_match_pytorch_with_ties(torch, seed, kind):
    rng = np.random.default_rng(seed)
    size, _, geometry = random_geometry(rng)
    options = {"stride": geometry["stride"], "padding": rng.integers(0, size // 2 + 1).tolist()}
    x = small_integers(rng, rng.integers(1, 3), 3, *(size + rng.integers(0, 5, len(size))))
    if kind == "max":
        x[x == -4], x[x == 4] = -np.inf, np.nan
    peer = getattr(torch.nn.functional, f"{kind}_pool{len(size)}d")
    dy, expected = run_torch(torch, rng, lambda x: peer(x, size.tolist(), **options), x)
    got = run_in_layout(rng, getattr(reference, f"{kind}_pool"), x, dy, size.tolist(), **options)
    for ours, theirs in zip(got, expected, strict=True):
        assert_strictly_close(ours, theirs, atol=1e-14)


def test_fold_batch_norm_matches_pytorch(torch):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 3, 5)), rng.normal(size=(4, 3, 2))
    bias, *statistics = rng.uniform(0.5, 2, (5, 4))
    y = torch.conv1d(*map(torch.tensor, (x, w, bias)))
    expected = torch.nn.functional.batch_norm(y, *map(torch.tensor, statistics), eps=0.1)
    assert_allclose(reference.conv(x, *reference.fold_batch_norm(w, bias, *statistics, eps=0.1)), expected)


@pytest.mark.parametrize(
    ("padding", "pads"), [("valid", (0, 0)), ("full", (9, 9)), ("causal", (9, 0)), ("same", (4, 5))]
)
def test_named_padding_with_stride_and_dilation(padding, pads):
    x, w, options = np.arange(1, 12)[None], [[[1, 10, 100, 1000]]], {"stride": 2, "dilation": 3}
    expected = reference.conv(np.pad(x, [(0, 0), pads]), w, **options)
    assert_array_equal(reference.conv(x, w, padding=padding, **options), expected)


@pytest.mark.parametrize("stride", [1, 2, 3, 5])
@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
def test_transposed_same_is_the_adjoint_and_causal_trims_the_end(kernel, stride):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, 2, 4), small_integers(rng, 2, 3, kernel)
    adjoint = reference.conv_backward_data(x, w, (3, 4 * stride), stride=stride, padding="same")
    assert_array_equal(reference.conv_transpose(x, w, stride=stride, padding="same"), adjoint)
    whole = np.pad(reference.conv_transpose(x, w, stride=stride), [(0, 0), (0, stride)])
    assert_array_equal(
        reference.conv_transpose(x, w, stride=stride, padding="causal"), whole[:, : 4 * stride]
    )


def test_padding_wider_than_the_kernel():
    y, backward = reference.vjp(reference.conv, np.ones((1, 5)), np.ones((1, 1, 2)), [0.5], padding=4)
    assert_array_equal(y - 0.5, [[0, 0, 0, 1, 2, 2, 2, 2, 1, 0, 0, 0]])
    np.testing.assert_equal(backward(np.ones_like(y)), ([[2] * 5], [[[5, 5]]], [12]))
    np.testing.assert_equal(backward(np.ones_like(y), needs=(False, True, False)), (None, [[[5, 5]]], None))


def test_stride_larger_than_the_kernel_fills_out():
    out = np.full((1, 11), np.nan)
    assert (
        reference.conv_backward_data(np.ones((1, 3)), np.ones((1, 1, 2)), (1, 11), stride=4, out=out) is out
    )
    assert_array_equal(out, [[1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0]])


def test_strided_depthwise_weight_gradient_keeps_its_borders():
    x, dy = np.ones((7, 8, 8)), np.ones((7, 4, 4))
    dw, _ = reference.conv_backward_weights(x, dy, (7, 1, 3, 3), stride=2, padding=1, groups=7)
    assert_array_equal(dw, [[[[9, 12, 12], [12, 16, 16], [12, 16, 16]]]] * 7)


def test_transposed_values():
    y = reference.conv_transpose(np.ones((1, 4)), np.ones((1, 1, 2)), stride=3, dilation=3)
    assert_array_equal(y, [[1, 0, 0, 2, 0, 0, 2, 0, 0, 2, 0, 0, 1]])
    y = reference.conv_transpose([[1, 2]], [[[1, 10, 100]]], stride=2, padding=1, output_padding=1)
    assert_array_equal(y, [[10, 102, 20, 200]])


def test_same_puts_the_odd_cell_after():
    assert_array_equal(reference.conv([[1, 2, 3, 4, 5]], [[[1, 10]]], padding="same"), [[21, 32, 43, 54, 5]])


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_empty_batch(mode):
    y, backward = reference.vjp(
        reference.conv, np.ones((0, 3, 7, 7)), np.ones((4, 3, 2, 2)), padding_mode=mode
    )
    dx, dw, dbias = backward(y)
    assert (y.shape, dx.shape, dbias) == ((0, 4, 6, 6), (0, 3, 7, 7), None)
    assert_array_equal(dw, np.zeros((4, 3, 2, 2)), strict=True)


def test_nan_stays_in_its_windows():
    x, w = np.ones((1, 20)), np.ones((1, 1, 3))
    x[0, 13] = np.nan
    assert np.flatnonzero(np.isnan(reference.conv(x, w))).tolist() == [11, 12, 13]
    assert np.flatnonzero(np.isnan(reference.conv_transpose(x, w, dilation=2))).tolist() == [13, 15, 17]


def test_out_may_overlap_x():
    x, w = np.arange(16.0).reshape(1, 4, 4), np.ones((1, 1, 3, 3))
    expected = reference.conv(x, w, padding="same")
    assert_array_equal(reference.conv(x, w, padding="same", out=x), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_is_rounded_once(name):
    dtype = np.float16 if name == "float16" else pytest.importorskip("ml_dtypes").bfloat16
    ones = np.ones((3, 2, 32, 32), dtype)
    _, dbias = reference.conv_backward_weights(ones, ones, (2, 2, 1, 1))
    assert (dbias.dtype, dbias.tolist()) == (dtype, [3072, 3072])


def test_result_types():
    x, w = np.ones((1, 2), np.uint8), np.ones((1, 1, 1), np.float32)
    assert reference.conv(x, w).dtype == np.float32
    assert reference.conv(x, w.astype(int)).dtype == np.float64
    assert reference.conv(x, w, dtype=np.float16).dtype == np.float16
    x = [[-1e30, 0.5, 1.5, 2.5, 1e30]]
    assert reference.conv(x, w, out=np.empty((1, 5), np.uint8)).tolist() == [[0, 0, 2, 2, 255]]
    assert reference.conv(x, w, dtype=np.int64).tolist() == [[-(2**63), 0, 2, 2, 2**63 - 1]]


def test_result_has_the_memory_order_of_x():
    x, w = np.ones((2, 5, 5, 3)).transpose(0, 3, 1, 2), np.ones((4, 3, 2, 2))
    assert reference.conv(x, w).transpose(0, 2, 3, 1).flags.c_contiguous
    assert reference.conv(x.copy(), w).flags.c_contiguous


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 2}, "channels"),
        ({"stride": 0}, "stride"),
        ({"padding": -1}, "padding"),
        ({"padding": "half"}, "padding"),
        ({"padding_mode": "mirror"}, "padding_mode"),
        ({"dilation": 5}, "spans"),
        ({"bias": [1]}, "bias"),
        ({"out": np.empty((2, 1, 4, 4))}, "out"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        reference.conv(np.ones((3, 5, 5)), np.ones((2, 3, 2, 2)), **options)


def test_reference_imports_nothing_from_the_rest_of_the_package():
    for path in Path(reference.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert getattr(node, "level", 0) <= 1, path
                assert "fastconv" not in ast.unparse(node), path
