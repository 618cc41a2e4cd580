"""The recurrent layers as guests: threads, forks, signals, the floating-point mode and array bounds."""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rnn_samples import assert_same, leaves, sample

import fastconv as fc

HERE = Path(__file__).parent


def run_python(program, **environment):
    paths = os.pathsep.join([str(HERE), str(Path(fc.__file__).parents[1])])
    prelude = "import os, signal, time, numpy as np, fastconv as fc\nfrom rnn_samples import *\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + program],
        env=os.environ | {"PYTHONPATH": paths} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    "sizes",
    [
        ("lstm+peephole+projection", 12, 1, 200, 300),
        ("gru+attention", 30, 50, 20, 40, 2, "concat"),
        ("gru_reset_first", 8, 9, 100, 260, 1, "sum"),
    ],
)
def test_the_same_bits_at_any_thread_count(isa, sizes):
    call = sample(*sizes, ragged=sizes[2] > 1)
    expected = call.both_passes(workers=1)
    for workers in (2, 3, 8):
        assert_same(call.both_passes(workers=workers), expected)


@pytest.mark.parametrize("granted", ["1", "2"])
def test_fewer_threads_than_asked_for_give_the_same_bits(granted):
    program = """
call = sample("lstm", 20, 1, 400, 400)
assert_same(call.both_passes(workers=4), call.both_passes(workers=1))
print(call.explain(workers=4).workers, fc._kernels.runtime.team.HAS_OPENMP)
"""
    assert run_python(program, OMP_THREAD_LIMIT=granted) in (["4", "True"], ["1", "False"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_the_same_result():
    program = """
call = sample("lstm", 20, 1, 400, 400)
expected = call.both_passes(workers=2)
if os.fork() == 0:
    signal.alarm(60)
    assert_same(call.both_passes(workers=2), expected)
    os._exit(0)
print(os.wait()[1])
"""
    assert run_python(program) == ["0"]


def test_a_signal_stops_a_long_call_and_the_layer_still_works():
    """The whole call would outlast the test's timeout by far."""
    program = """
call = sample("lstm", 3, 1, 2000, 1)
shapes = {"weight_ih": (8000, 2000), "weight_hh": (8000, 1), "weight_hr": (1, 2000)}
call.weights = {key: np.full(shape, 0.01, "f") for key, shape in shapes.items()}
layer = fc.LSTM(call.weights)
expected = layer(call.x)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    layer(np.broadcast_to(call.x[0], (10**7, 1, 2000)))
except KeyboardInterrupt:
    assert_same(layer(call.x), expected)
    print("stopped")
"""
    assert run_python(program) == ["stopped"]


def test_a_decaying_state_reaches_zero_and_the_callers_mode_is_restored(isa):
    """Without flushing it would stop at 3e-45, where rounding undoes the decay."""
    weights = {"weight_ih": np.ones((1, 1), "f"), "weight_hh": np.full((1, 1), 0.75, "f")}
    y, _ = fc.rnn(np.eye(400, 1, dtype="f"), weights, activation="relu")
    assert y[300, 0] == pytest.approx(0.75**300, rel=1e-5, abs=0)
    assert y[-1, 0] == 0
    assert (np.full(4, np.float32(1e-41)) * np.float32(2) > 0).all()


def before_a_guard_page(array):
    """A copy whose last byte is followed by a page that cannot be read."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    guarded = np.ndarray(array.shape, array.dtype, memory, size - array.nbytes)
    guarded[...] = array
    return guarded


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("cell", ["tanh", "lstm+peephole+projection", "gru+attention", "gru_reset_first"])
@pytest.mark.parametrize(("steps", "inputs", "hidden"), [(1, 1, 1), (2, 16, 17), (5, 17, 16), (2, 35, 35)])
def test_nothing_is_read_past_an_array(isa, cell, steps, inputs, hidden):
    call = sample(cell, steps, 3, inputs, hidden, 2, "concat")
    expected = call.both_passes()
    call.x, call.dy = before_a_guard_page(call.x), before_a_guard_page(call.dy)
    call.weights = {key: before_a_guard_page(value) for key, value in call.weights.items()}
    call.attention = tuple(map(before_a_guard_page, call.attention))
    for name in ("state", "dstate"):
        parts = tuple(map(before_a_guard_page, leaves(getattr(call, name)).values()))
        setattr(call, name, parts if call.name == "lstm" else parts[0])
    assert_same(call.both_passes(), expected)
