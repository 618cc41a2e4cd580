"""Numbers at the ends of their types, shared memory and repeated calls, on a device."""

import re
from pathlib import Path

import numpy as np
import pytest
from device_calls import check_default, to_device
from support.convolutions import PASSES, assert_equal, case
from support.processes import run_python

import fastconv as fc
from fastconv import ops, reference

pytestmark = pytest.mark.usefixtures("cupy")
ONE = np.ones((1, 1, 1), "f")


def conv(*args, **options):
    """`fc.conv` of host arrays, computed on the device."""
    y = fc.conv(*map(to_device, args), **{name: to_device(value) for name, value in options.items()})
    return (y.values if isinstance(y, fc.Quantized) else y).get()


@pytest.mark.parametrize("name", PASSES)
def test_denormals_are_kept(name):
    call = case(name, (2, 2), (6,), (3,), bias=False).changed(lambda a: a * np.float32(2.0**-140), only=0)
    assert np.any(call.expected[0])
    check_default(call)


def test_denormal_products_and_arguments_of_ops_are_kept():
    assert conv(np.full((1, 2), 2.0**-126, "f"), np.full((1, 1, 2), 0.5, "f")).item() == 2.0**-126
    tiny = np.float32([[1e-39]])
    assert conv(tiny, ONE, post=["relu", "log"]).item() == pytest.approx(np.log(1e-39), rel=1e-6)


@pytest.mark.parametrize(("name", "more"), [("conv_transpose", ()), ("conv_backward_data", [(1, 1, 9)])])
def test_out_does_not_narrow_the_arithmetic(cupy, name, more):
    x, w = to_device(1e9 + np.arange(8.0)[None, None]), to_device(np.array([[[-1.0, 1]]]))
    assert fc.conv(x, w, out=cupy.empty((1, 1, 7), "f")).get().ravel().tolist() == [1] * 7
    y = getattr(fc, name)(x, w, *more, out=cupy.empty((1, 1, 9), "f"))
    assert y.get().ravel()[1:-1].tolist() == [-1] * 7


def test_out_widens_the_arithmetic_and_dtype_chooses_it():
    x, w = np.float32([[2**24, 1]]), np.ones((1, 1, 2), "f")
    assert conv(x, w, out=np.empty((1, 1))).item() == 2**24 + 1
    assert conv(np.array([[1e9, 1e9 + 1]]), np.array([[[-1.0, 1]]]), dtype="f").item() == 0


def test_a_result_of_another_byte_order_is_refused():
    with pytest.raises(TypeError, match="native byte order"):
        conv(ONE, ONE, dtype=np.dtype("f").newbyteorder())


def test_an_int32_bias_does_not_wrap_a_real_result():
    x, w = (fc.Quantized(np.full((1, 1, 1), 127, np.int8), 1.0) for _ in range(2))
    assert conv(x, w, np.int32([2**31 - 1])).item() == pytest.approx(2**31 - 1 + 127**2, rel=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_int32_bias_saturates_an_exact_sum(sign):
    x, w = fc.Quantized(np.int8([[[127, -127]]]), 0.5), fc.Quantized(np.int8([[[127 * sign]]]), 0.25)
    bias = sign * (2**31 - 9)
    expected = np.clip([bias + sign * 127**2, bias - sign * 127**2], -(2**31), 2**31 - 1)
    assert conv(x, w, np.int32([bias]), dtype=np.int32).ravel().tolist() == expected.tolist()


def test_long_sums_of_bytes_are_exact_or_saturate():
    x = fc.Quantized(np.full((1, 2048, 7, 7), 255, np.uint8), 0.5)
    w = fc.Quantized(np.int8([127, -127, 3])[:, None, None, None] * np.ones(x.shape, np.int8), 0.25)
    bias = np.int32([1, 2, 3])
    sums = 255 * x.size * np.array([127, -127, 3]) + bias
    assert conv(x, w, bias, dtype=np.int32).ravel().tolist() == [2**31 - 1, -(2**31), sums[2]]
    assert_equal(conv(x, w, bias).ravel(), np.float32(sums / 8))


def test_int64_results_are_exact_or_refused(cupy):
    x, w = np.int64([[[2**52 - 1, 2**52 - 2]]]), np.int64([[[1, 1]]])
    assert conv(x, w, dtype=np.int64).item() == 2**53 - 3
    x, w, large = to_device(x), to_device(w), to_device(np.int64([2**53 + 1]))
    out, dy = cupy.zeros((1, 1, 1), np.int64), large.reshape((1, 1, 1))
    for call in (
        lambda: fc.conv(x * 2, w, out=out),
        lambda: fc.conv(x * -2, w, dtype=np.int64),
        lambda: fc.conv(w, w, large, out=out),
        lambda: fc.conv(w, w, post=ops.add(large), out=out),
        lambda: fc.conv_transpose(dy, w, dtype=np.int64),
        lambda: fc.conv_backward_data(dy, w, x.shape, dtype=np.int64),
        lambda: fc.conv_backward_weights(w, dy, w.shape, dtype=np.int64),
    ):
        with pytest.raises(ValueError, match=r"2\*\*53"):
            call()
    assert out.get().item() == 0


def test_a_nan_is_quantized_to_the_zero_point():
    y = conv(np.float32([[np.nan, 1, np.inf, -np.inf]]), ONE, post=ops.quantize(0.1, 128, np.uint8))
    assert y.tolist() == [[128, 138, 255, 0]]


def test_an_integer_bias_of_quantized_weights_has_one_meaning():
    x, w = fc.Quantized(np.int8([[2]]), 0.5), fc.Quantized(np.int8([[[4]]]), 0.25)
    assert conv(x, w, np.int32([8])).item() == conv(x, w, np.float32([1])).item() == 2
    for given, bias in (x.dequantize(), np.int32([8])), (x, np.int64([8])):
        with pytest.raises(TypeError, match="integer bias"):
            conv(given, w, bias)


@pytest.mark.parametrize("x", [np.float32([[4]]), fc.Quantized(np.int8([[4]]), 1.0)], ids=["real", "bytes"])
def test_pruned_channels_keep_their_tiny_scales(x):
    w = fc.Quantized(np.full((3, 1, 1), 64, np.int8), [1, 2.0**-133, 0], axis=0)
    with np.errstate(all="raise"):
        y = conv(x, w)
    assert_equal(y, np.float32([[256], [2.0**-125], [0]]))


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "conv_backward_data"])
def test_a_broadcast_x_may_share_memory_with_out(cupy, name):
    call = case(name, (1, 1), (5, 8), (3, 3), groups=4, padding=1)
    buffer = to_device(call.args[0])
    call = call.changed(lambda a: np.broadcast_to(a[:, :1], a.shape), only=0)
    x = cupy.broadcast_to(buffer[:, :1], buffer.shape)
    assert getattr(fc, name)(x, *map(to_device, call.args[1:]), **call.options, out=buffer) is buffer
    np.testing.assert_array_equal(buffer.get(), call.expected)


@pytest.mark.parametrize("place", [to_device, np.asarray])
def test_a_0d_operand_is_read_at_each_call(place):
    operand = place(np.array(2, "f"))
    x, post = to_device(ONE), [ops.add(operand), ops.linear(operand, 0)]
    assert fc.conv(x, x, post=post).get().item() == 6
    operand[...] = 5
    assert fc.conv(x, x, post=post).get().item() == 30


def test_options_that_have_no_key_do_not_share_a_plan():
    x, w = to_device(np.ones((1, 1, 12), "f")), to_device(ONE)
    assert [fc.conv(x, w, stride=range(n, n + 1)).shape[-1] for n in (1, 2, 3)] == [12, 6, 4]


def test_each_call_has_its_own_batch_and_scales():
    w = fc.Quantized(np.int8([[[3]]]), 0.5)
    for batch, scale, zero in (4, 1.0, 1), (2, 2.0, 1), (8, 2.0, 3):
        x = fc.Quantized(np.full((batch, 1, 4), 9, np.uint8), scale, zero)
        np.testing.assert_array_equal(conv(x, w), np.full((batch, 1, 4), (9 - zero) * scale * 1.5, "f"))


def test_compiled_kernels_are_kept_on_disk_and_a_damaged_one_is_replaced(cupy, tmp_path):
    folder = tmp_path / "compiled"
    program = f"""
        import os, sys
        os.environ["CUPY_CACHE_DIR"] = {str(folder)!r}
        sys.path.append({str(Path(__file__).parent)!r})
        import emulated_cupy, fastconv as fc
        if {not hasattr(cupy, "__version__")}:
            sys.modules["cupy"] = emulated_cupy.cupy
        import cupy
        x = cupy.asarray([[[3.0]]])
        print(fc.conv(x, x).get().item())
    """
    assert run_python(program).strip() == "9.0"
    (kernel,) = folder.glob("fastconv-*")
    written = kernel.stat()
    assert run_python(program).strip() == "9.0"
    assert kernel.stat().st_mtime_ns == written.st_mtime_ns
    kernel.write_bytes(kernel.read_bytes()[: written.st_size // 2])
    assert run_python(program).strip() == "9.0"
    assert kernel.stat().st_size > written.st_size // 2


def test_the_examples_of_the_manual_give_the_right_values():
    """Those on CuPy alone, which can be emulated."""
    page, names = (Path(__file__).parents[2] / "docs" / "cuda.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if "torch" not in code and "Stream" not in code:
            exec(code, names)
    # All samples and channels are alike, so one of each stands for them.
    x, w = names["x"].get()[:1, :1], names["w"].get()[:1]
    y = reference.conv(x, w, padding=3, post=[ops.add(x), "gelu"])
    dw, dbias = reference.conv_backward_weights(x, y, w.shape, padding=3)
    batch, dx = len(names["x"]), reference.conv_backward_data(y, w, x.shape, padding=3)
    hidden = reference.conv(x, w, padding=3, post="relu")
    of_layer = {"hidden": hidden, "gradient": reference.conv_backward_data(hidden, w, x.shape, padding=3)}
    for name, expected in {"y": y, "dx": dx, "dw": batch * dw, "dbias": batch * dbias, **of_layer}.items():
        got = names[name].get()
        np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), rtol=1e-5)
