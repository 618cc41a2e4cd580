"""A seeded fuzzer. Each seed draws a call with its arrays and settings, and holds it to the reference.

Run it from tests/: ``python -m support.fuzz --first 0 --seeds 1000``.
"""

import argparse
import faulthandler
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import ml_dtypes
import numpy as np
from rnn import rnn_samples

import fastconv as fc
from fastconv import reference
from fastconv._cli import cases as notation
from fastconv._core import machine
from fastconv._core.rnn import DIRECTIONS
from fastconv._kernels import team
from support import guards
from support.convolutions import (
    DISGUISES,
    FORWARD,
    MODES,
    PASSES,
    Case,
    assert_equal,
    case,
    channels_inner,
    forced,
    integers,
    other_configs,
    pick,
    random_case,
)

TYPES = ("float32", "float64", "float16", ml_dtypes.bfloat16, "int8", "int16", "int32", "int64")
SMOOTH = (
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
    "gelu_tanh",
    "elu",
    "mish",
    "softplus",
    "hardswish",
    "leaky_relu",
)


class Draw:
    """One seed's random choices, and its count of the calls that were checked."""

    def __init__(self, seed):
        self.rng, self.calls = np.random.default_rng(seed), 0
        self.side = pick(self.rng, None, *guards.SIDES)

    def pick(self, *choices):
        return pick(self.rng, *choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def placed(self, array):
        """The same values, lying in memory in any way."""
        if self.chance(0.3) and array.dtype.kind != "V":
            array = self.pick(*DISGUISES, *[channels_inner] * 2 * (array.ndim > 2))(array)
        return guards.guarded(array, self.side) if self.side else array

    def typed(self, array):
        return self.placed(array.astype(self.pick(*TYPES)) if self.chance(0.15) else array)

    def operand(self, shape):
        if self.chance(0.4):
            shape = [self.pick(1, size) for size in shape][self.number(0, len(shape) - 1) :]
        return self.typed(integers(self.rng, shape))

    def exact_op(self, shape, channels):
        """An op that keeps small integers whole, and at most triples an error."""
        kind = self.number(0, 5)
        if kind < 2:
            return self.pick("relu", "relu6", "abs", fc.ops.clip(-5, 40))
        if kind == 2:
            values = self.typed(integers(self.rng, channels))
            return self.pick(fc.ops.linear(values, 2), fc.ops.linear(-1, values), fc.ops.prelu(values))
        binary = self.pick(fc.ops.add, fc.ops.add, fc.ops.sub, fc.ops.mul, fc.ops.minimum, fc.ops.maximum)
        return binary(self.operand(shape))

    def with_post(self, call, channel_axis):
        bare = call.expected
        post = [self.exact_op(bare.shape, bare.shape[channel_axis]) for _ in range(self.number(1, 3))]
        smooth = (
            [self.pick(*SMOOTH)] if self.chance(0.3) and bare.dtype.name in ("float32", "float64") else []
        )
        call = call.with_options(post=post + smooth)
        sizes = [np.abs(y.astype(float)).max(initial=1) for y in (bare, call.expected)]
        call.post_error, call.post_gain = 3e-5 * len(smooth), 30 * max(1, sizes[0] / sizes[1])
        return call

    def every_solver(self, call, run):
        """`run` takes a method, and runs the call."""
        for plan in call.plans():
            if plan.method != "no_workspace" or plan.flops < 1e6:
                call.hold(run(plan.method), plan)
                configs = other_configs(plan, self.number(0, 2), self.rng)
                for config in configs:
                    with forced(plan, config):
                        call.hold(run(plan.method), plan)
                self.calls += 1 + len(configs)

    def with_out(self, call):
        out = self.placed(np.full_like(call.expected, 77)) if self.chance(0.5) else None
        if out is None:
            return call
        given, expected = (
            call.with_options(out=out, **({"dtype": None} if "dtype" in call.options else {})),
            call.expected,
        )
        given.expected = expected.astype(out.dtype)
        return given


def convolution(draw):
    name = draw.pick(*PASSES)
    call = random_case(draw.rng, name)
    dtype = draw.pick(*TYPES, "uint8") if draw.chance(0.15) else call.args[0].dtype
    call = call.changed(draw.typed, dtype=dtype, workers=draw.pick(1, 1, 2, 3, 8))
    if name in FORWARD and draw.chance(0.6) and np.dtype(dtype).itemsize > 2:
        call = draw.with_post(call, -1 if call.options["channels_last"] else 1)
    if name in FORWARD and draw.chance(0.3):
        layer_methods(draw, call)
        return
    call = call if name == "conv_backward_weights" else draw.with_out(call)
    folds = name == "conv_backward_data" and call.options["padding_mode"] != "zeros"
    limit = None if folds else draw.pick(*[None] * 8, 3000, 20_000, 100_000)
    with fc.config_context(workspace_limit=limit):
        draw.every_solver(call, lambda method: call.run(method=method))


def layer_methods(draw, call):
    x = call.args[0]
    for method in fc.explain(call.layer(), x).candidates:
        layer = call.layer(method=method)
        call.hold(layer(x), fc.explain(layer, x))
        draw.calls += 1


def small_layers(draw, rank, count):
    """The weights and options of layers that fit each other, and the first one's input channels."""
    first = channels = draw.number(1, 40)
    layers = []
    for _ in range(count):
        groups = draw.pick(1, channels)
        outputs = draw.number(1, 40) if groups == 1 else channels
        kernel = draw.pick([1] * rank, [3] * rank, [draw.number(1, 5) for _ in range(rank)])
        options = {
            "stride": draw.pick(1, 1, 2, [draw.number(1, 3) for _ in kernel]),
            "dilation": draw.pick(1, 1, 1, 2),
            "padding": draw.pick("same", "same", "causal", "full"),
            "padding_mode": draw.pick(*["zeros"] * 9, *MODES),
            "groups": groups,
            "post": fc.ops.clip(-9, 9),
            "method": "direct",
        }
        w = integers(draw.rng, (outputs, channels // groups, *kernel))
        layers.append((w, integers(draw.rng, outputs), options))
        channels = outputs
    return layers, first


def chain(draw):
    rank, last = draw.pick(1, 2, 2, 2, 3), draw.chance(0.6)
    layers, channels = small_layers(draw, rank, draw.number(2, 3))
    size = [draw.number(1, (300, 30, 7)[rank - 1]) for _ in range(rank)]
    shape = (draw.number(1, 3), *((*size, channels) if last else (channels, *size)))
    expected = x = draw.placed(integers(draw.rng, shape))
    for w, bias, options in layers:
        expected = reference.conv(expected, w, bias, channels_last=last, **options)
    shared = {"channels_last": last, "workers": draw.pick(1, 2, 3)}
    whole = fc.Chain(fc.Conv(w, bias, **options, **shared) for w, bias, options in layers)
    operand, out = draw.operand(expected.shape), draw.pick(None, draw.placed(np.full_like(expected, 77)))
    y = whole(x, post=fc.ops.add(operand), out=out)
    assert_equal(y.astype("f"), (expected + operand.astype("f")).astype("f"), note=whole)
    draw.calls += 1


def stream(draw):
    name, last = draw.pick(*FORWARD), draw.chance(0.5)
    channels, groups = draw.pick(((draw.number(1, 20), draw.number(1, 20)), 1), ((1, 1), draw.number(1, 40)))
    options = {
        "stride": draw.number(1, 4),
        "dilation": draw.number(1, 3),
        "groups": groups,
        "method": "direct",
    }
    length, order = draw.number(1, 60), "nhwc" if last else "nchw"
    call = case(name, channels, (length,), (draw.number(1, 9),), padding="causal", order=order, **options)
    layer, state, pieces, time_axis = call.layer(), None, [], 1 if last else 2
    for chunk in np.split(call.args[0], np.sort(draw.rng.integers(0, length + 1, 3)), time_axis):
        y, state = layer.stream(draw.placed(chunk.copy()).astype("f", copy=False), state)
        pieces.append(y)
    assert_equal(np.concatenate(pieces, time_axis), call.expected, note=call)
    draw.calls += len(pieces)


def gradient(draw):
    """`vjp` of a convolution, a pool or an activation."""
    call = draw.pick(random_pool, lambda _: random_case(draw.rng, draw.pick(*FORWARD)))(draw)
    function, args, options = getattr(fc, call.name), call.args, call.options
    if call.name in FORWARD:
        options = {**options, "post": draw.pick(None, "relu", fc.ops.leaky_relu(2)), "method": "direct"}
    if draw.chance(0.2):
        function, args, options = getattr(fc.ops, draw.pick(*SMOOTH))(), (args[0] / 4,), {}
    args = [draw.placed(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    (y, backward), (expected, twin) = (library.vjp(function, *args, **options) for library in (fc, reference))
    dy = draw.placed(integers(draw.rng, y.shape, y.dtype))
    for got, wanted in zip((y, *backward(dy)), (expected, *twin(dy)), strict=True):
        if got is not None or wanted is not None:
            assert_equal(got, wanted, 0 if "post" in options else 3e-5, call)
    draw.calls += 2


def random_pool(draw):
    rank = draw.number(1, 3)
    size = [draw.number(1, (20, 5, 3)[rank - 1]) for _ in range(rank)]
    image = [taps + draw.number(0, (80, 24, 6)[rank - 1]) for taps in size]
    channels, last = draw.pick(1, 3, draw.number(1, 70)), draw.chance(0.5)
    shape = (draw.number(1, 2), *((*image, channels) if last else (channels, *image)))
    options = {
        "stride": draw.pick(None, [draw.number(1, 4) for _ in size]),
        "padding": draw.pick(
            0, "same", [(draw.number(0, taps - 1), draw.number(0, taps - 1)) for taps in size]
        ),
        "channels_last": last,
        "workers": draw.pick(1, 2, 3),
    }
    x = draw.placed(integers(draw.rng, shape, draw.pick("float32", "float64")))
    return Case(draw.pick("max_pool", "avg_pool"), (x, size), options, post_error=1e-6)


def pool(draw):
    call = draw.with_out(random_pool(draw))
    draw.every_solver(call, lambda method: call.run(method=method))


def recurrence(draw):
    cell = draw.pick(*rnn_samples.CELLS)
    sizes = [draw.number(1, most) for most in (5, 14, 50, 50, 2)]
    call = rnn_samples.sample(
        cell,
        *sizes,
        draw.pick(*DIRECTIONS),
        ragged=draw.chance(0.5),
        batch_first=draw.chance(0.5),
        dtype="float64" if cell == "relu" or draw.chance(0.3) else "float32",
        seed=draw.number(0, 1 << 30),
    )
    expected = call.both_passes(reference)
    call.x, call.dy = draw.placed(call.x), draw.placed(call.dy)
    if draw.side:
        for name in ("weights", "state", "dstate", "attention", "lengths"):
            setattr(call, name, guards.guarded(getattr(call, name), draw.side))
    for method in call.explain().candidates:
        options = {"method": method, "workers": draw.pick(1, 2, 3)}
        plan = call.explain(**options)
        rnn_samples.assert_close(call.both_passes(**options), expected)
        rnn_samples.assert_close(call.run_layer(call.layer(**options)), expected[0])
        draw.calls += 3
        for config in other_configs(plan, 2, draw.rng):
            with forced(plan, config):
                rnn_samples.assert_close(call.run(**options), expected[0])
            draw.calls += 1


DESCRIPTORS = (
    "mb1ic64ih56oc64kh3ph1",
    'g4mb2ic8oc12_ih9oh5kh3sh2dh0ph1_iw7ow7kw1sw1dw0pw0n"a name"',
    "transposed float64 nchw mb2ic3id4ih5iw6oc2kd2kh2kw2sd2sh2sw2",
    "backward reflect ic1iw100oc1kw7pw3 # a comment",
    "lstm l2t5mb3slc7sic9dhc9 concat ragged",
)


def descriptor(draw):
    """A damaged descriptor is refused with a ValueError, or else read as a problem that can be planned."""
    text = list(draw.pick(*DESCRIPTORS))
    for _ in range(draw.number(1, 3)):
        at = draw.number(0, len(text))
        piece = draw.pick(
            *'0123456789gmbiocdhwkspn_ "#-\t\0é٣', "", "", "99999", "9" * 30, "sw2", "oh3", "dh5"
        )
        text[at : at + draw.number(0, 2)] = piece
    draw.calls += 1
    try:
        cases = notation.read_line("".join(text), notation.Terms())
    except ValueError as error:
        assert "^" in str(error), "".join(text)  # noqa: PT017
        return
    for found in cases:
        (again,) = notation.read_line(str(found.problem), notation.Terms())
        assert str(again.problem) == str(found.problem), "".join(text)


KINDS = (*[convolution] * 13, pool, chain, stream, gradient, gradient, recurrence, descriptor)


@contextmanager
def cache_sizes(sizes):
    """With tiny caches, small arrays are cut into many blocks, as large ones are on a real CPU."""
    machine.this_machine.cache_clear()
    try:
        with mock.patch.object(machine, "_cache_sizes", return_value=sizes):
            yield
    finally:
        machine.this_machine.cache_clear()


def run_seed(seed):
    """The kind of call that this seed drew, and how many calls were checked."""
    draw = Draw(seed)
    kind = draw.pick(*KINDS)
    with ExitStack() as stack:
        stack.enter_context(fc.config_context(isa=draw.pick(*fc.available_isas())))
        if kind is chain or draw.chance(0.4):
            stack.enter_context(cache_sizes((8 << 10, draw.pick(16, 32, 128) << 10, 256 << 10)))
        if draw.side:
            stack.enter_context(guards.guarded_allocations(draw.side))
        try:
            kind(draw)
        except Exception as error:
            error.add_note(f"to repeat it: python -m support.fuzz --first {seed} --seeds 1")
            raise
    return kind.__name__, draw.calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this time")
    parser.add_argument("--verbose", action="store_true", help="name each seed, to find one that crashes")
    args = parser.parse_args()
    faulthandler.enable()
    team.check_scratch(True)
    calls, end = Counter(), time.monotonic() + args.seconds
    for seed in range(args.first, args.first + args.seeds):
        if args.verbose:
            print(seed, file=sys.stderr, flush=True)
        kind, count = run_seed(seed)
        calls[kind] += count
        if time.monotonic() > end:
            break
    print(f"seeds {args.first} to {seed}: {calls.total()} calls and no fault", dict(calls))


if __name__ == "__main__":
    main()
