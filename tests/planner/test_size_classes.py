"""One program serves a class of sizes: rightly, with bits that no earlier call changes, without Python."""

import gc
import sys
from unittest import mock

import numpy as np
import pytest
from support.convolutions import FORWARD, LAYERS, assert_equal, integers, layer_case, random_case

import fastconv as fc
from fastconv import reference
from fastconv._planner import cache
from fastconv._solvers.conv import packing


def python_calls(function):
    """How many Python functions run within `function`."""
    calls = []
    gc.disable()
    sys.setprofile(lambda frame, event, arg: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls.count("call") - 1


def programs(layer):
    return layer._run.__self__.count


def grown(rng, call):
    """An input like the call's, a little larger along some axes."""
    x = call.args[0]
    channel = x.ndim - 1 if call.options["channels_last"] else 1
    shape = [size + (axis != channel) * rng.integers(2 + size // 3) for axis, size in enumerate(x.shape)]
    larger = np.empty_like(x, shape=shape)
    larger[...] = integers(rng, shape, x.dtype)
    return larger


@pytest.mark.parametrize("name", FORWARD)
def test_resized_programs_match_the_reference(isa, name):
    rng = np.random.default_rng(list(f"{isa} {name} resized".encode()))
    for _ in range(12):
        call = random_case(rng, name).fractional
        layers = [call.layer(method=method) for method in call.explain().candidates]
        for x in [grown(rng, call) for _ in range(4)]:
            expected = getattr(reference, name)(x, *call.args[1:], **call.options)
            for layer in layers:
                try:
                    y = layer(x)
                except ValueError as error:
                    assert "does not apply" in str(error)  # noqa: PT017
                else:
                    assert_equal(y, expected, 5e-5, (call, x.shape, layer._weighted.op.method))


@pytest.mark.parametrize("name", FORWARD)
@pytest.mark.parametrize("layer", LAYERS)
def test_bits_do_not_depend_on_earlier_sizes(name, layer, rng):
    call = layer_case(name, layer).changed(lambda array: rng.standard_normal(array.shape, np.float32))
    inputs = [grown(rng, call) for _ in range(5)]
    forwards, backwards = call.layer(workers=1), call.layer(workers=3)
    first = [forwards(x) for x in inputs]
    second = [backwards(x) for x in inputs[::-1]][::-1]
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_a_repeated_call_and_a_new_size_run_next_to_no_python(rng):
    w = rng.standard_normal((8, 8, 3), np.float32)
    layer, known, new = fc.Conv(w, padding=1), np.ones((1, 8, 500), "f"), np.ones((1, 8, 501), "f")
    calls = {
        3: layer,
        7: lambda x: layer(x, post=fc.ops.add(x)) is None,
        5: lambda x: fc.conv(x, w, padding=1) is None,
    }
    for most, call in calls.items():
        call(known)
        assert python_calls(lambda: call(known)) <= most + 1  # noqa: B023
        assert python_calls(lambda: call(new)) <= most + 1  # noqa: B023


@pytest.mark.parametrize("stride", [1, 2])
def test_a_sweep_of_sizes_makes_few_programs_and_packs(stride, rng):
    layer = fc.Conv(rng.standard_normal((32, 16, 3, 3), np.float32), stride=stride, padding=1)
    with mock.patch.object(packing, "gather", wraps=packing.gather) as gather:
        for width in range(64, 1064):
            layer(np.zeros((1, 16, 2, width), "f"))
    assert programs(layer) <= 20
    assert 1 <= gather.call_count <= 3


def test_the_least_recently_used_program_goes_first(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PROGRAMS", 3)
    layer = fc.Conv(np.ones((1, 1, 1)))
    inputs = {size: np.ones((1, size)) for size in range(1, 9)}
    for size in inputs:
        layer(inputs[size])
        assert python_calls(lambda: layer(inputs[1])) < 10
    assert programs(layer) == 3
    assert python_calls(lambda: layer(inputs[2])) > 100
