"""Prepared layers on a device's input, and the programs that calls on a device keep."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_calls import to_device, to_host
from support.convolutions import assert_equal, integers

import fastconv as fc
from fastconv import ops, reference
from fastconv._cuda import builder

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.mark.parametrize(("kind", "name"), [(fc.Conv, "conv"), (fc.ConvTranspose, "conv_transpose")])
def test_a_layer_runs_where_its_input_is(rng, kind, name):
    x, w, bias, scale = (integers(rng, shape) for shape in ((2, 4, 9), (4, 2, 3), 4, 4))
    options = {"groups": 2, "padding": 1, "post": [ops.linear(scale, 1), "relu"]}
    layer = kind(w.astype(w.dtype.newbyteorder()), bias, **options)
    expected = getattr(reference, name)(x, w, bias, **options).astype("f")
    assert_equal(to_host(layer(to_device(x))), expected)
    assert_equal(layer(x), expected)
    assert fc.explain(layer, to_device(x)).isa.startswith("sm_")
    out = to_device(x)
    assert pickle.loads(pickle.dumps(layer))(to_device(x), post=ops.add(out), out=out) is out
    assert_equal(to_host(out), expected + x)


def test_weights_are_uploaded_once_for_each_device(cupy, rng, monkeypatch):
    uploads, upload = [], builder.upload
    monkeypatch.setattr(builder, "upload", lambda array: uploads.append(array.shape) or upload(array))
    w = integers(rng, (2, 2, 3))
    layer, devices = fc.Conv(w), min(2, cupy.cuda.runtime.getDeviceCount())
    for size in (7, 12, 7):
        x = integers(rng, (1, 2, size))
        for ordinal in range(devices):
            with cupy.cuda.Device(ordinal):
                there = to_device(x)
            y = layer(there)
            assert y.data.device_id == ordinal
            assert_equal(to_host(y), reference.conv(x, w).astype("f"))
    assert uploads == [w.shape] * devices


def test_a_layer_of_quantized_weights_takes_bytes_and_reals(rng):
    x = fc.Quantized(rng.integers(0, 256, (2, 2, 9)).astype(np.uint8), 0.5, 77)
    w = fc.Quantized(rng.integers(-128, 128, (3, 2, 3)).astype(np.int8), [1, 0.5, 0.25], [0, 3, -2], axis=0)
    bias = integers(rng, 3)
    layer = fc.Conv(w, bias, padding=1)
    expected = reference.conv(x.dequantize(), w.dequantize(), bias, padding=1).astype("f")
    for given in (x, x.dequantize()):
        assert_equal(to_host(layer(to_device(given))), expected)


def test_a_layer_can_be_tuned_on_a_device(rng, cache_folder, monkeypatch):
    monkeypatch.setattr("fastconv._planner.tuning.search.REDUCED_CONFIGS", 1)
    monkeypatch.setattr("fastconv._cuda.target._MOST_LAUNCHES", 1)
    x, w = integers(rng, (1, 2, 8)), integers(rng, (2, 1, 3))
    layer = fc.Conv(w, groups=2)
    assert fc.tune(layer, to_device(x), budget=30).tuned
    assert fc.explain(fc.conv, to_device(x), to_device(w), groups=2).tuned
    assert_equal(to_host(layer(to_device(x))), reference.conv(x, w, groups=2).astype("f"))


def test_new_arrays_and_numbers_make_no_new_program(rng):
    w = integers(rng, (2, 2, 3))
    layer = fc.Conv(w)
    fc.explain(layer, w)  # the first look at the tuning database outdates all programs
    for slope in (0.5, 0.25, 2.0):
        x, skip = integers(rng, (1, 2, 7)), integers(rng, (1, 2, 5))
        post = [ops.add(skip), ops.leaky_relu(slope)]
        y = layer(to_device(x), post=to_device(post))
        assert_equal(to_host(y), reference.conv(x, w, post=post).astype("f"))
    assert layer._run.__self__.count == 1


def test_an_operand_that_overlaps_out_is_read_before_it_is_written(rng):
    x, w, memory = integers(rng, (1, 2, 40)), integers(rng, (2, 2, 1)), integers(rng, (1, 2, 40))
    out = to_device(memory)
    fc.conv(to_device(x), to_device(w), post=ops.add(out[:, ::-1, ::-1]), out=out)
    assert_equal(to_host(out), (reference.conv(x, w) + memory[:, ::-1, ::-1]).astype("f"))


@pytest.mark.parametrize(("kind", "name"), [(fc.Conv, "conv"), (fc.ConvTranspose, "conv_transpose")])
def test_a_layer_copies_a_devices_weights_and_pickles_without_them(rng, kind, name):
    x, w, bias, scale = (integers(rng, shape) for shape in ((2, 4, 9), (4, 2, 3), 4, 4))
    options = {"groups": 2, "padding": 1, "post": [ops.linear(scale, 1), "relu"]}
    expected = getattr(reference, name)(x, w, bias, **options).astype("f")
    there, post = (to_device(w), to_device(bias)), to_device(options.pop("post"))
    layer = kind(*there, post=post, **options)
    forced = kind(*there, post=post, method="sliding", **options)
    for array in (*there, post[0].args[0]):
        array[...] = 0
    assert_equal(layer.w, w)
    assert_equal(layer(x), expected)
    for own in (layer, forced):
        pickled = pickle.dumps(own)
        assert b"cupy" not in pickled
        assert_equal(to_host(pickle.loads(pickled)(to_device(x))), expected)
    with pytest.raises(ValueError, match="method must be one of"):
        forced(x)


def quantized_layer(rng, method):
    """A layer with all that could be made again in each call, and what gives an input and its result."""
    w = fc.Quantized(rng.integers(-128, 128, (8, 4, 3)).astype(np.int8), 2.0 ** -np.arange(8), axis=0)
    options = {"groups": 2, "padding": 1, "post": ops.linear(integers(rng, 8), integers(rng, 8))}

    def sample(zero_point, batch=2):
        x = fc.Quantized(rng.integers(0, 256, (batch, 8, 9)).astype(np.uint8), 0.5, zero_point)
        return to_device(x), reference.conv(x.dequantize(), w.dequantize(), **options).astype("f")

    return fc.Conv(to_device(w), method=method, **options), sample


@pytest.mark.parametrize("method", ["sliding", "gemm"])
def test_a_repeated_call_is_one_launch_at_any_zero_point(cupy, rng, monkeypatch, method):
    layer, sample = quantized_layer(rng, method)
    steps, driver = [], cupy.cuda.driver
    monkeypatch.setattr(
        driver, "launchKernel", lambda *a, launch=driver.launchKernel: steps.append(launch(*a))
    )
    layer(sample(1)[0])
    steps.clear()
    for name in ("upload", "uploaded"):
        monkeypatch.setattr(builder, name, None)
    for zero_point in (77, 255):
        x, expected = sample(zero_point)
        assert_equal(to_host(layer(x)), expected)
    assert len(steps) == 2


@pytest.mark.parametrize("method", ["sliding", "gemm"])
def test_a_layer_is_captured_on_a_stream_that_it_has_not_run_on(gpu, rng, method):
    layer, sample = quantized_layer(rng, method)
    (x, _), (later, expected) = sample(77), sample(77)
    layer(x)
    gpu.cuda.Device().synchronize()
    with gpu.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = layer(x)
        graph = stream.end_capture()
        x.values[...] = later.values
        graph.launch()
        assert_equal(to_host(y), expected)


def test_a_graph_keeps_the_scales_that_it_captured(gpu, rng):
    x = to_device(fc.Quantized(np.ones((1, 1, 1), np.int8), 1.0))
    w = to_device(fc.Quantized(np.ones((2, 1, 1), np.int8), [2, 3], axis=0))
    gpu.cuda.Device().synchronize()
    with gpu.cuda.Stream(non_blocking=True) as stream:
        fc.conv(x, w)
        stream.begin_capture()
        y = fc.conv(x, w)
        graph = stream.end_capture()
        for scale in range(4, 1100):
            fc.conv(x, fc.Quantized(w.values, [scale, scale], axis=0))
        graph.launch()
        assert y.get().ravel().tolist() == [2, 3]


def test_new_threads_share_a_layer(gpu, rng):
    w, xs = integers(rng, (2, 2, 3)), [integers(rng, (1, 2, 7)) for _ in range(400)]
    layer, pairs = fc.Conv(w), [(to_device(x), gpu.empty((1, 2, 5), "f")) for x in xs]
    layer(pairs[0][0], out=pairs[0][1])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: layer(pair[0], out=pair[1]), pairs))
    assert_equal(gpu.concatenate(results).get(), reference.conv(np.concatenate(xs), w).astype("f"))
