"""Sizes past 32 bits work. Sizes that cannot work are refused at once, under a cap on memory."""

import sys
import tracemalloc

import numpy as np
import pytest
from support.convolutions import MODES, Case
from support.processes import run_python

import fastconv as fc

STEP = 1 << 20

#: Each is an expression of `fc`, of `ones` (which takes no memory), and of small `x` and `w`.
REFUSED = (
    "fc.conv(x, w, padding=2**62)",
    "fc.conv(x, w, padding=2**40)",
    "fc.conv(x, w, padding=2**20)",
    "fc.conv(x, w, padding=2**14, padding_mode='reflect')",
    "fc.conv(x, w, padding=(2**32, 0))",
    "fc.conv(x, w, stride=2**63)",
    "fc.conv(x, w, dilation=2**63, padding='same')",
    "fc.conv(x, w, dilation=2**38, padding='full')",
    "fc.conv(x, w, groups=2**70)",
    "fc.conv(x, w, workers=10**6)",
    "fc.conv(x, w, workers=-2**70)",
    "fc.conv(ones(2**40, 2, 8, 8), w)",
    "fc.conv(ones(1, 2, 2**15, 2**15), w)",
    "fc.conv(x, ones(2**36, 2, 3, 3))",
    "fc.conv(ones(1, 2**36, 3, 3), ones(1, 2**36, 3, 3))",
    "fc.conv(ones(1, 1, 2**36), ones(1, 1, 2**36))",
    "fc.Conv(ones(2**20, 2**20, 3, 3))",
    "fc.Conv(w, padding=2**20)(x)",
    "fc.conv_transpose(x, w, stride=2**40)",
    "fc.conv_transpose(x, w, stride=2**12)",
    "fc.conv_transpose(x, w, dilation=2**30)",
    "fc.conv_transpose(ones(1, 1, 2), ones(1, 1, 2**34), stride=2**34)",
    "fc.conv_backward_data(ones(1, 2, 1, 1), w, (1, 2, 2**30, 2**30), stride=2**30)",
    "fc.conv_backward_data(ones(1, 2, 1, 1), w, (1, 2, 2**64, 3), stride=2**40)",
    "fc.conv_backward_data(ones(2**40, 2, 6, 6), w, (2**40, 2, 8, 8))",
    "fc.conv_backward_weights(ones(1, 2**20, 1), ones(1, 2**20, 1), (2**20, 2**20, 1))",
    "fc.conv_backward_weights(ones(1, 1, 1), ones(1, 1, 1), (1, 1, 2**39), padding='same')",
    "fc.conv_backward_weights(x, x, (2, 2, 2**64, 3))",
    "fc.max_pool(x, 2, padding=2**30)",
    "fc.max_pool(x, 2**64)",
    "fc.avg_pool(ones(2**40, 2, 8, 8), 2)",
    "fc.lstm(ones(2**40, 1, 2), cell)",
    "fc.lstm(ones(1, 2**40, 2), cell)",
    "fc.lstm(ones(2**28, 2**28, 2), cell)",
    "fc.lstm(ones(1, 1, 2), {'weight_ih': ones(2**22, 2), 'weight_hh': ones(2**22, 2**20)})",
    "fc.LSTM(cell, workers=10**6)",
    "fc.set_config(workers=10**6)",
)
#: These ask for much, but are cheap to do.
DONE = (
    "fc.conv(ones(8, 64, 56, 56), ones(64, 64, 3, 3), workers=1024)",
    "fc.conv(x, w, stride=2**40, padding=2**40)",
    "fc.conv(x, w, dilation=2**38, padding='same', padding_mode='circular')",
    "fc.conv(ones(0, 2, 2**25, 2**25), w)",
    "fc.conv_transpose(x, w, stride=2**36, padding=7 * 2**35)",
    "fc.conv_backward_data(x, w, x.shape, dilation=2**38, padding='same')",
    "fc.conv_backward_weights(x, x, w.shape, dilation=2**38, padding='same', padding_mode='reflect')",
    "fc.max_pool(x, 2, stride=2**40, padding=2**40)",
)
CAPPED = """
    import resource, time, numpy as np, fastconv as fc

    def ones(*shape):
        return np.broadcast_to(np.float32(1), shape)

    x, w = np.ones((1, 2, 8, 8), "f"), np.ones((2, 2, 3, 3), "f")
    cell = {{"weight_ih": np.ones((8, 2), "f"), "weight_hh": np.ones((8, 2), "f")}}
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
    for expression in {expressions!r}:
        print(expression, end=" -> ", flush=True)
        start, outcome = time.thread_time(), "done"
        try:
            eval(expression)
        except (ValueError, MemoryError):
            outcome = "refused"
        print(outcome if time.thread_time() - start < 1 else "slow", flush=True)
"""


@pytest.mark.plain_memory
@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    ("expressions", "outcome"), [(REFUSED, "refused"), (DONE, "done")], ids=["refused", "done"]
)
def test_absurd_sizes_end_at_once_under_a_cap_on_memory(expressions, outcome):
    lines = run_python(CAPPED.format(expressions=expressions), timeout=60).splitlines()
    assert lines == [f"{expression} -> {outcome}" for expression in expressions]


def marked(shape, dtype, marker):
    """Zeros that take no memory until they are written."""
    try:
        x = np.zeros(shape, dtype)
    except MemoryError:
        pytest.skip("this system does not overcommit memory")
    x[marker] = 7
    return x


@pytest.mark.plain_memory
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("shape", "stride", "marker"),
    [
        ((1, 1, 2049 * STEP + 1), (STEP,), (0, 0, 2049 * STEP)),
        ((1, 1, 2**16 + 1, 2**15 + 1), (2**12, 2**12), (0, 0, 2**16, 2**15)),
        ((1, 33, 2**26 + 1), (2**23,), (0, 32, 2**26)),
        ((33, 1, 2**26 + 1), (2**23,), (32, 0, 2**26)),
    ],
    ids=["width", "height", "channels", "batch"],
)
def test_arrays_of_over_2_to_the_31_elements(isa, shape, stride, marker, dtype):
    x = marked(shape, dtype, marker)
    small = x[:, :, *(slice(None, None, step) for step in stride)].astype("float32")
    assert x.size > 2**31
    assert small.sum() == 7
    w, options = np.ones((shape[1], 1, *[1] * len(stride)), "f"), {"stride": stride, "groups": shape[1]}
    for name, args, expected in (
        ("conv", (x, w), small),
        (
            "conv_backward_weights",
            (x, small, w.shape),
            fc.conv_backward_weights(small, small, w.shape, groups=shape[1]),
        ),
    ):
        call = Case(name, args, options)
        call.expected = expected
        call.check()
    assert np.array_equal(fc.max_pool(x, [1] * len(stride), stride=stride), small)


@pytest.mark.plain_memory
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_out_may_span_over_2_to_the_31_elements(isa, name):
    call = Case(name, (np.arange(40, dtype="f").reshape(2, 1, 20), np.ones((1, 1, 3), "f")), {"padding": 1})
    call.check(out=marked((2, 1, 20, 2**26), "float32", (0, 0, 0, 1))[..., 0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("groups", [1, 20])
@pytest.mark.parametrize("axis", [0, 1])
def test_vast_strides_and_dilations_cost_nothing(isa, mode, groups, axis):
    """Each mode repeats the padded input with a period that divides 120, so the offsets can be reduced."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(-3, 4, (1, 20, 4, 4)).astype("f"), np.ones((20, 20 // groups, 3, 3), "f")

    def options(cells):
        along = [(1, cells)[i == axis] for i in range(2)]
        shared = {"padding": along, "padding_mode": mode, "groups": groups}
        return [{"dilation": along, **shared}, {"stride": along, **shared}]

    for near, far in zip(options(121), options(120 * 2**30 + 1), strict=True):
        dy = Case("conv", (x, w), near).expected
        for name, args in ("conv", (x, w)), ("conv_backward_weights", (x, dy, w.shape)):
            call = Case(name, args, far)
            call.expected = Case(name, args, near).expected
            call.check(fractions=False)


@pytest.mark.parametrize("name", ["conv", "integer conv", "max_pool"])
def test_no_result_is_allocated_beside_a_vast_out(name, monkeypatch):
    """It may be a file that is larger than memory."""
    monkeypatch.setattr("fastconv._planner.lower.MAX_PLANNED_SIZE", 0)
    x, w = np.ones((1, 1, 1021, 1019), np.int8), np.ones((1, 1, 1, 1), np.int8)
    arguments = {"conv": (x, w), "integer conv": (fc.Quantized(x, 1), fc.Quantized(w, 1)), "max_pool": (x, 1)}
    out = np.zeros(x.shape, np.float32)
    with fc.config_context(workers=1, workspace_limit=out.nbytes // 8):
        tracemalloc.start()
        getattr(fc, name.split()[-1])(*arguments[name], out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < out.nbytes
    assert (out == 1).all()
