"""The arithmetic of networks, against NumPy, SciPy and PyTorch."""

import itertools

import numpy as np
import pytest
from scipy import special
from support.graphs import Call, assert_same_bits, random_bits, shuffled

from fastconv._graph.ops.elementwise import BINARY, UNARY, binary, cast, unary, where
from fastconv._graph.values import Value

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [np.float32, np.float64]
TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
LOGIC = ["logical_and", "logical_or", "logical_xor"]


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, 1e-20, 0.5, 1, 1.5, 2, 2.5, 3, 89, 710]
    sizes = np.array([*sizes, 2**23 + 1, 1e15, 1e30, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def samples(rng, dtype):
    scaled = rng.standard_normal((5, 4000)) * [[1e-3], [1], [10], [3000], [1e6]]
    zeros = np.arange(1, 3000) * (np.pi / 2)
    anything = random_bits(rng, (4000,), dtype) * dtype(1)
    return np.concatenate([specials(dtype), scaled.ravel(), zeros, anything], dtype=dtype)


def assert_ulps(actual, exact, ulps):
    expected = exact.astype(actual.dtype)
    is_special = ~np.isfinite(expected)
    np.testing.assert_array_equal(actual[is_special], expected[is_special])
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()
    actual, exact, expected = actual[~is_special], exact[~is_special], expected[~is_special]
    if ulps:
        assert np.max(abs(actual - exact) / np.spacing(abs(expected)), initial=0) <= ulps
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "ulps"),
    [
        *((name, 0) for name in ("negative", "abs", "sqrt", "reciprocal", "square", "sign")),
        *((name, 0) for name in ("floor", "ceil", "trunc", "round")),
        *((name, 4) for name in ("exp", "log", "erf", "sin", "cos")),
    ],
)
def test_unary_ops_are_within_a_few_ulps(rng, isa, dtype, name, ulps):
    x, call = samples(rng, dtype), Call(lambda graph, x: unary(graph, name, x))
    y = call(x)
    assert y.dtype == dtype
    assert not call.uses_host
    assert_ulps(y, getattr(special if name == "erf" else np, name)(x.astype(np.float64)), ulps)


@pytest.mark.parametrize(
    ("name", "numbers", "expected"),
    [
        ("relu", (), lambda f, x: f.relu(x)),
        ("relu6", (), lambda f, x: f.relu6(x)),
        ("clip", (-1, 2), lambda f, x: x.clamp(-1, 2)),
        ("clip", (2, -1), lambda f, x: x.clamp(2, -1)),
        ("leaky_relu", (0.2,), lambda f, x: f.leaky_relu(x, 0.2)),
        ("elu", (0.7,), lambda f, x: f.elu(x, 0.7)),
        ("hardsigmoid", (0.2, 0.4), lambda f, x: (0.2 * x + 0.4).clamp(0, 1)),
        ("gelu_tanh", (), lambda f, x: f.gelu(x, approximate="tanh")),
        *(
            (name, (), lambda f, x, name=name: getattr(f, name)(x))
            for name in ("sigmoid", "tanh", "silu", "gelu", "hardswish", "mish", "softplus")
        ),
    ],
)
def test_activations_are_those_of_pytorch(rng, name, numbers, expected):
    torch = pytest.importorskip("torch")
    x = 4 * rng.standard_normal(500, np.float32)
    y = Call(lambda graph, x: unary(graph, name, x, *numbers))(x)
    np.testing.assert_allclose(y, expected(torch.nn.functional, torch.tensor(x).double()), 2e-6, 1e-6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", *COMPARISONS, *LOGIC])
def test_binary_ops_are_exact_with_either_operand_broadcast(isa, dtype, name):
    row, call = specials(dtype), Call(lambda graph, a, b: binary(graph, name, a, b))
    square = np.repeat(row[:, None], row.size, 1)
    for a, b in (square, row), (row, square), (row[:, None], row):
        y, expected = call(a, b), getattr(np, name)(a, b)
        assert y.dtype == expected.dtype
        assert not call.uses_host
        assert_ulps(y, expected, 0)


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_min_and_max_keep_a_nan_from_either_side(isa, name):
    a = specials(np.float32)
    y = Call(lambda graph, a, b: binary(graph, name[:3], a, b))(a[:, None], a)
    np.testing.assert_array_equal(y, getattr(np, name)(a[:, None], a))


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_of_arrays(rng, isa, dtype):
    call = Call(lambda graph, a, b: binary(graph, "pow", a, b))
    exponents = np.concatenate([specials(dtype), rng.uniform(-5, 5, 40)], dtype=dtype)
    bases = samples(rng, dtype)
    bases = np.concatenate([specials(dtype), bases[::23], abs(bases[::29])])[:, None]
    whole = np.repeat(exponents[None], len(bases), 0)
    for b in exponents, whole:
        assert_ulps(call(bases, b), np.power(bases.astype(np.float64), whole.astype(np.float64)), 6)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 7, 30, -1, -2, -4, 0.5, -0.5, 1.5, 0.25])
def test_constant_powers(rng, dtype, exponent):
    x = samples(rng, dtype)
    y = Call(lambda graph, x: binary(graph, "pow", x, exponent))(x)
    wide = x.astype(np.float64)
    assert_ulps(
        y, np.sqrt(wide) if exponent == 0.5 else wide**exponent, 0 if exponent in (0, 1, 2, 0.5) else 6
    )


@pytest.mark.parametrize(
    "name", ["add", "subtract", "divide", "minimum", "less", "logical_or", "bitwise_and"]
)
def test_types_combine_as_in_numpy(rng, name):
    call = Call(lambda graph, a, b: binary(graph, name, a, b))
    for first, second in itertools.product(TYPES, TYPES):
        a, b = random_bits(rng, (40,), first), random_bits(rng, (40,), second)
        b[:20] = a[:20].astype(second) + np.ones((), second)
        try:
            expected = getattr(np, name)(a, b)
        except TypeError:
            with pytest.raises(TypeError):
                call(a, b)
        else:
            np.testing.assert_array_equal(call(a, b), expected, strict=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_python_numbers_take_the_type_of_the_array(dtype):
    x = np.array([0, 0.1, 1, 3, 100]).astype(dtype)
    for name, number in [("add", 2), ("divide", 0.1), ("equal", 0.1), ("less", 1000), ("greater", -1)]:
        for flip in 1, -1:
            y = Call(lambda graph, x: binary(graph, name, *(x, number)[::flip]))(x)  # noqa: B023
            np.testing.assert_array_equal(y, getattr(np, name)(*(x, number)[::flip]), strict=True)


@pytest.mark.parametrize("dtype", TYPES[1:])
def test_unary_ops_keep_integers_whole(rng, dtype):
    x = random_bits(rng, (50,), dtype)
    for name, expected in [("neg", -x), ("abs", abs(x)), ("relu", np.maximum(x, 0)), ("not", x == 0)]:
        y = Call(lambda graph, x: unary(graph, name, x))(x)  # noqa: B023
        np.testing.assert_array_equal(y, expected, strict=True)


def test_other_ufuncs_run_on_the_host(rng):
    assert {"arctan", "isnan", "neg"} <= UNARY
    assert {"floor_divide", "fmod", "prelu"} <= BINARY
    call = Call(lambda graph, x: binary(graph, "fmod", unary(graph, "arctan", x), 0.3))
    for size in 5, 700:
        x = rng.standard_normal((3, size), np.float32)
        np.testing.assert_array_equal(call(x), np.fmod(np.arctan(x), 0.3), strict=True)
    assert call.uses_host


@pytest.mark.parametrize("source", TYPES)
def test_casts_are_those_of_numpy(rng, source):
    for target in TYPES:
        x = random_bits(rng, (70,), source)
        if x.dtype.kind == "f" and np.dtype(target).kind in "iu":
            x = rng.uniform(-0.9 if "u" in target else -127, 127, 70).astype(source)
        y = Call(lambda graph, x: cast(graph, x, np.dtype(target)))(x)  # noqa: B023
        np.testing.assert_array_equal(y, x.astype(target), strict=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_where_chooses_exactly(rng, dtype):
    call = Call(where)
    for shapes in itertools.permutations([(4, 5, 37), (5, 1), (37,)]):
        mask, a, b = map(random_bits, [rng] * 3, shapes, ["?", dtype, dtype])
        np.testing.assert_array_equal(call(mask, a, b), np.where(mask, a, b), strict=True)
    y = Call(lambda graph, mask, a: where(graph, mask, a, True))(mask * 1e-60, a)
    np.testing.assert_array_equal(y, np.where(mask, a, True), strict=True)


def test_broadcasts_in_any_memory_order(rng):
    call = Call(lambda graph, a, b: binary(graph, "sub", a, b))
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 5, 17], rank := rng.integers(0, 8), p=[0.1, 0.35, 0.3, 0.2, 0.05])
        shapes = [np.where(rng.random(rank) < 0.3, 1, shape)[rng.integers(2) :] for _ in "ab"]
        a, b = (shuffled(rng, np.asarray(rng.standard_normal(own), np.float32)) for own in shapes)
        assert_same_bits(call(a, b), np.asarray(a - b))
    with pytest.raises(ValueError, match=r"could not be broadcast .* \(2, 3\) \(4,\)"):
        call(np.ones((2, 3)), np.ones(4))


@pytest.mark.parametrize("channels", [3, 8, 24, 32, 100, 127, 1000])
def test_images_against_channels_and_the_other_order(rng, isa, channels):
    bias = rng.standard_normal((channels, 1, 1), np.float32)

    def build(graph, x, gate, other):
        y = binary(graph, "mul", binary(graph, "add", Value.of(bias), x), gate)
        return binary(graph, "div", y, other)

    call = Call(build)
    for height, width in (9, 15), (3, 4), (13, 31):
        x = rng.standard_normal((2, height, width, channels), np.float32).transpose(0, 3, 1, 2)
        gate, other = rng.standard_normal((2, channels, 1, 1), np.float32), rng.random(x.shape, np.float32)
        y = call(x, gate, other)
        assert y.strides == x.strides
        assert_same_bits(y, (bias + x) * gate / other)


def test_tiles_of_mixed_orders_fit_their_scratch(rng):
    call = Call(lambda graph, a, b: binary(graph, "less", a, b))
    for rows, columns in (3, 43777), (37, 5300), (61, 2680), (700, 900):
        a, b = (
            rng.standard_normal((rows, columns), np.float32),
            rng.standard_normal((columns, rows), np.float32),
        )
        assert_same_bits(call(a, b.T), a < b.T)


def test_one_program_serves_all_large_sizes(rng):
    call = Call(lambda graph, x: unary(graph, "neg", x, workers=2))
    for size in rng.integers(200, 900, 12):
        x = rng.standard_normal((size, 200), np.float32)
        assert_same_bits(call(x), -x)
    assert call.compiled.count == 1
