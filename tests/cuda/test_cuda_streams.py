"""Other libraries' arrays: their owners' work and ours stay in order."""

import numpy as np
import pytest
from device_calls import hold, to_device
from support.convolutions import layer_case

import fastconv as fc
from fastconv import ops

#: Tens of milliseconds, in which work that does not wait runs ahead.
DELAY = 50_000_000
OPTIONS = {"groups": 4}


@pytest.fixture(params=["default", "side"])
def ours(request, gpu):
    with gpu.cuda.Stream(non_blocking=True) if request.param == "side" else gpu.cuda.Stream.null as stream:
        yield stream


def delay(torch, stream):
    """One of CuPy's."""
    with torch.cuda.stream(
        torch.cuda.ExternalStream(stream.ptr) if stream.ptr else torch.cuda.default_stream()
    ):
        torch.cuda._sleep(DELAY)


def warmed(torch, call):
    """x, w and out. All kernels have been loaded, which would wait for the device."""
    x, w, out = (torch.ones(shape, device="cuda") for shape in ((2, 4, 50), (4, 1, 1), (2, 4, 50)))
    call(x, w, out)
    torch.cuda._sleep(1)
    out.fill_(0).clone()
    torch.cuda.synchronize()
    return x, w, out


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, out: fc.conv(x, w, out=out, **OPTIONS),
        lambda x, w, out: fc.conv_backward_data(x, w, x.shape, out=out, **OPTIONS),
        lambda x, w, out, layer=fc.Conv(np.ones((4, 1, 1), "f"), **OPTIONS): layer(x, out=out),  # noqa: B008
    ],
    ids=["conv", "conv_backward_data", "layer"],
)
@pytest.mark.parametrize("late", ["theirs", "ours"])
def test_a_side_stream_sees_out_and_may_reuse_x_at_once(torch, ours, call, late):
    x, w, out = warmed(torch, call)
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = torch.empty_like(out)
        torch.cuda._sleep(DELAY) if late == "theirs" else delay(torch, ours)
        x.fill_(3)
        assert call(x, w, out) is out
        x.fill_(5)
        seen.copy_(out)
    torch.cuda.synchronize()
    assert seen.unique().tolist() == out.unique().tolist() == [3]


def test_an_operand_is_waited_for_at_each_call(torch, gpu, ours):
    x, w = gpu.ones((2, 4, 50), "f"), gpu.ones((4, 1, 1), "f")
    operand, *_ = warmed(torch, lambda operand, *_: fc.conv(x, w, post=ops.add(operand), **OPTIONS))
    post = ops.add(operand)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        operand.fill_(3)
        y = fc.conv(x, w, post=post, **OPTIONS)
    assert np.unique(y.get()).tolist() == [4]


def test_a_layer_waits_for_its_weights(torch, ours):
    _, w, _ = warmed(torch, lambda *_: None)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        layer = fc.Conv(w.fill_(3), **OPTIONS)
    assert np.unique(layer.w).tolist() == [3]


def test_tensors_are_taken_where_they_are_and_give_plain_arrays(torch, gpu):
    call = layer_case("conv", "depthwise")
    y = call.changed(lambda array: torch.from_numpy(array).cuda()).run()
    assert type(y) is gpu.ndarray
    hold(call, y)


def test_tensors_that_cannot_be_lent_are_refused(torch):
    x = torch.ones((1, 1, 1), device="cuda")
    with pytest.raises(TypeError, match=r"w cannot be read.*detach"):
        fc.conv(x, torch.nn.Parameter(x))
    with pytest.raises(TypeError, match="resolve_neg"):
        fc.conv(x, torch.complex(x, x).conj().imag)


def test_the_host_waits_for_a_library_that_does_not_tell_its_stream(cupy, monkeypatch):
    class Lender:
        __cuda_array_interface__ = None

        def __init__(self, array):
            self._lent, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    x, out, waits = to_device(np.full((1, 1, 1), 3, "f")), to_device(np.zeros((1, 1, 1), "f")), []
    stream = cupy.cuda.get_current_stream()
    monkeypatch.setattr(stream, "synchronize", lambda wait=stream.synchronize: waits.append(wait()))
    fc.conv(x, x)
    assert not waits
    assert fc.conv(Lender(x), x, out=(lender := Lender(out))) is lender
    assert (len(waits), out.get().item()) == (1, 9)
