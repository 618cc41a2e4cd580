import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import ops, reference

PLAIN = (
    "relu relu6 leaky_relu elu sigmoid tanh silu gelu gelu_tanh hardsigmoid hardswish mish softplus exp log "
    "sqrt square abs round"
)
ACTIVATIONS = [
    *(getattr(ops, name)() for name in PLAIN.split()),
    ops.leaky_relu(-2.5),
    ops.elu(0.3),
    ops.clip(-1, 2),
    ops.clip(None, 0.5),
    ops.hardsigmoid(0.25, 0.25),
    ops.hardsigmoid(-0.5, 0.25),
    ops.linear(3, -1),
    *(ops.pow(exponent) for exponent in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1 / 3, 1.7, 10.1, 64, 65, 101, -100)),
]
TOLERANCES = {"float32": {"rtol": 2e-5, "atol": 5e-6}, "float64": {"rtol": 1e-12, "atol": 1e-14}}


def whole_range(dtype):
    limits = np.finfo(dtype)
    sizes = [
        np.arange(0, 30, 1 / 256),
        np.arange(30, 800, 0.37),
        np.linspace(0.2, 2.5, 3001),
        np.exp(np.linspace(np.log(2 * limits.tiny), np.log(limits.max / 8), 3000)),
    ]
    x = np.concatenate(sizes).astype(dtype)
    return np.concatenate([x, -x])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("op", ACTIVATIONS, ids=repr)
def test_values_and_slopes_are_accurate_over_the_whole_range(op, dtype, isa):
    x = whole_range(dtype)
    expected, expected_backward = reference.vjp(op, x[None])
    y, backward = fc.vjp(op, x[None])
    assert y.dtype == dtype
    assert_array_equal(op(x), y[0])
    assert_allclose(y, expected, **TOLERANCES[dtype])
    (slope,), (expected_slope,) = backward(np.ones_like(y)), expected_backward(np.ones_like(y))
    # Next to overflow, a power may be infinite before its factor is applied.
    known = (abs(expected_slope) < np.finfo(dtype).max / 4) & np.isfinite(expected)
    assert_allclose(slope[known], expected_slope[known], **TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_nan_is_kept_and_infinities_follow_the_definition(dtype, isa):
    x = np.array([[np.nan, np.inf, -np.inf, 0.0, -0.0]], dtype)
    for op in ACTIVATIONS:
        y, expected = op(x), reference.apply_post(x, op)
        assert np.isnan(y[0, 0]), op
        assert_allclose(y, expected, **TOLERANCES[dtype], err_msg=repr(op))


def test_a_value_does_not_depend_on_its_place_in_a_vector(isa):
    for op in ACTIVATIONS:
        for value in (0.731, -1.234):
            assert len(np.unique(op(np.full(37, value, np.float32)))) == 1, op


@pytest.mark.parametrize("op", ACTIVATIONS[:31], ids=repr)
def test_slopes_match_finite_differences(op, rng):
    x, dy = rng.uniform(0.1 if op.name in ("log", "sqrt") else -4, 4, 50), rng.standard_normal(50)
    (dx,) = fc.vjp(op, x)[1](dy)
    assert_allclose(dx, dy * (op(x + 1e-6) - op(x - 1e-6)) / 2e-6, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "leaky_relu", "elu", "silu", "gelu", "hardsigmoid", "mish", "softplus"]
)
def test_slopes_match_pytorch_at_the_kinks_too(name):
    torch = pytest.importorskip("torch")
    x = torch.arange(-8, 8, 0.25, dtype=torch.float64, requires_grad=True)
    getattr(torch.nn.functional, name)(x).sum().backward()
    y, backward = fc.vjp(getattr(ops, name), x.detach().numpy())
    assert_allclose(backward(np.ones_like(y))[0], x.grad, atol=1e-7)


def test_backward_survives_changes_to_the_result_and_an_out_that_is_x():
    x = np.array([-1.0, 2.0])
    y, backward = fc.vjp(ops.square(), x, out=x)
    assert y is x
    y[...] = 0
    dy = np.ones(2)
    assert backward(dy)[0].tolist() == backward(dy)[0].tolist() == [-2, 4]
    with pytest.raises(ValueError, match=r"dy has shape \(3,\) but the result has shape \(2,\)"):
        backward(np.ones(3))


def test_vjp_refuses_quantizing_and_factories_that_need_arguments():
    with pytest.raises(ValueError, match="no gradients of integers"):
        fc.vjp(ops.quantize(2), np.ones(2))
    with pytest.raises(ValueError, match="needs an argument"):
        fc.vjp(ops.clip, np.ones(2))


def test_an_unpickled_op_still_runs():
    assert pickle.loads(pickle.dumps(ops.clip(0, 1)))([-1.0, 2.0]).tolist() == [0, 1]
