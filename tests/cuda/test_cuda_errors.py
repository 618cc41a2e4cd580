"""What a call with arrays on a device refuses, and what it says."""

import numpy as np
import pytest
from device_calls import to_device
from support.processes import run_python

import fastconv as fc

pytestmark = pytest.mark.usefixtures("cupy")
X, W, BIAS = np.ones((1, 2, 6), "f"), np.ones((2, 2, 1), "f"), np.ones(2, "f")
each_way = pytest.mark.parametrize(
    "way", [lambda f, *a, **k: f(*a, **k), fc.explain, fc.tune], ids=["call", "explain", "tune"]
)


def bytes_of(array):
    return fc.Quantized(array.astype(np.int8), 1.0)


@each_way
@pytest.mark.parametrize("name", ["x", "w", "bias", "out", "operand"])
def test_the_array_that_is_elsewhere_is_named(way, name):
    for alone, together in (lambda a: a, to_device), (to_device, lambda a: a):
        arrays = {"x": X, "w": W, "bias": BIAS, "out": X.copy(), "operand": X}
        arrays = {key: alone(a) if key == name else together(a) for key, a in arrays.items()}
        post = fc.ops.add(arrays.pop("operand"))
        with pytest.raises(TypeError, match=r"is on (the host|a CUDA device), but .*cupy\.as") as raised:
            way(fc.conv, **arrays, post=post)
        assert name == "x" or name in str(raised.value).partition(" is on ")[0]


def test_the_gradients_refuse_arrays_in_two_places():
    with pytest.raises(TypeError, match="w is on the host"):
        fc.conv_backward_data(to_device(X), W, X.shape)
    with pytest.raises(TypeError, match="dy is on the host"):
        fc.conv_backward_weights(to_device(X), X, W.shape)
    with pytest.raises(TypeError, match="dy is on a CUDA device"):
        fc.conv_backward_weights(X, to_device(X), W.shape)


def test_a_call_runs_on_the_device_of_its_arrays_and_refuses_two(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two devices")
    with cupy.cuda.Device(1):
        x, w = to_device(X), to_device(W)
    with pytest.raises(ValueError, match=r"w is on CUDA device 0, but .* on device 1"):
        fc.conv(x, to_device(W))
    y = fc.conv(x, w)
    assert (y.data.device_id, y.get().tolist()) == (1, (2 * X).tolist())


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: fc.max_pool(x, 2),
        lambda x, w: fc.explain(fc.avg_pool, x, 2),
        lambda x, w: fc.ops.relu()(x),
        lambda x, w: fc.Conv(W)(X, out=x),
        lambda x, w: fc.max_pool(X, 1, out=x),
        lambda x, w: fc.ops.relu()(X, out=x),
        lambda x, w: fc.Conv(W)(X, post=fc.ops.add(x)),
        lambda x, w: fc.ops.add(x)(X),
        lambda x, w: fc.Chain([fc.Conv(W)])(x),
        lambda x, w: fc.Quantized.from_float(x),
        lambda x, w: fc.Conv(W, padding="causal").stream(x),
        lambda x, w: fc.Conv(bytes_of(W), padding="causal").stream(bytes_of(x)),
        lambda x, w: fc.Conv(W, padding="causal").stream(X, post=fc.ops.add(x)),
        lambda x, w: fc.max_pool(bytes_of(x), 2),
        lambda x, w: fc.avg_pool(bytes_of(x), 2),
        lambda x, w: fc.Chain([fc.Conv(W), fc.Conv(W)])(X, out=x),
        lambda x, w: fc.conv(bytes_of(X), bytes_of(w)),
        lambda x, w: fc.conv(X, bytes_of(w)),
        lambda x, w: fc.vjp(fc.max_pool, x, 2),
        lambda x, w: fc.vjp(fc.conv, X, W)[1](x),
        lambda x, w: fc.rnn(x, {"weight_ih": np.ones((2, 6)), "weight_hh": np.ones((2, 2))}),
    ],
)
def test_a_function_without_a_gpu_form_says_which_have_one(call):
    with pytest.raises(TypeError, match=r"on a CUDA device.*Only conv, conv_transpose"):
        call(to_device(X), to_device(W))


@each_way
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((1, 6, 2), "f")}, ValueError, "pass channels_last=True"),
        ({"x": X.astype(np.complex64)}, TypeError, "x must hold integers or floats"),
        ({"w": None}, TypeError, "w must be an array"),
        ({"bias": np.ones(3, "f")}, ValueError, "bias has shape"),
        ({"out": np.ones((1, 2, 5), "f")}, ValueError, "out has shape"),
        ({"out": X, "dtype": "float16"}, TypeError, "pass only one"),
        ({"out": X.astype(bool)}, TypeError, "must (have|be) an integer or float type"),
        ({"post": fc.ops.add(np.ones(5, "f"))}, ValueError, "does not broadcast"),
        ({"post": ["relu"] * 57}, ValueError, "at most 56 steps"),
        ({"stride": 0}, ValueError, "stride"),
        ({"workers": 0}, ValueError, "workers"),
        ({"method": "winograd"}, ValueError, "method on a CUDA device must be one of .*'sliding', 'gemm'"),
    ],
)
def test_bad_arguments_are_refused_as_on_the_cpu(way, changes, error, message):
    arguments = {name: to_device(value) for name, value in ({"x": X, "w": W} | changes).items()}
    with pytest.raises(error, match=message):
        way(fc.conv, **arguments)


def test_a_forced_solver_gives_its_reason():
    args = to_device(X), to_device(X[..., :3]), W.shape
    plan = fc.explain(fc.conv_backward_weights, *args, stride=2)
    assert (plan.method, plan.declined["tiles"]) == ("strips", "needs stride 1, got (2,)")
    assert plan.isa.startswith("sm_")
    assert "bytes of shared memory" in str(plan)
    with pytest.raises(ValueError, match="'tiles' does not apply: needs stride 1"):
        fc.conv_backward_weights(*args, stride=2, method="tiles")
    with fc.config_context(workspace_limit=0), pytest.raises(ValueError, match="raise workspace_limit"):
        fc.conv_backward_weights(*args, stride=2)


def test_the_cpu_never_imports_cupy_and_its_absence_is_explained():
    program = """
        import sys, numpy as np, fastconv as fc
        x = np.ones((1, 1, 4))
        fc.conv(x.tolist(), x, post=fc.ops.add([1])), fc.explain(fc.conv_backward_weights, x, x, (1, 1, 1))
        print([name for name in sys.modules if "cupy" in name or "._cuda" in name])
        sys.modules["cupy"] = None
        try:
            fc.conv(type("Tensor", (), {"__cuda_array_interface__": {}})(), x)
        except ImportError as error:
            print(error)
    """
    loaded, message = run_python(program).splitlines()
    assert loaded == "[]"
    assert "need CuPy: pip install 'fastconv[cuda]'" in message


def test_an_array_that_starts_within_an_element_is_refused(cupy):
    fc.conv(to_device(X), to_device(W))
    x = cupy.zeros(X.nbytes + 2, np.uint8)[2:].view("f").reshape(X.shape)
    with pytest.raises(ValueError, match="not aligned to its 4-byte elements"):
        fc.conv(x, to_device(W))
