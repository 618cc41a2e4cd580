"""A seeded fuzzer. Each seed draws a call with its arrays and settings, and holds it to the reference.

Run it from tests/: ``python -m support.fuzz --first 0 --seeds 1000``.
"""

import argparse
import faulthandler
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
from rnn import rnn_samples

import fastconv as fc
from fastconv import reference
from fastconv._cli import cases as notation
from fastconv._core import machine, settings
from fastconv._core.rnn import DIRECTIONS
from fastconv._kernels.calls.cache import forget_programs
from fastconv._kernels.runtime import team
from support import guards, resizes
from support import integers as bytes_cases
from support.convolutions import (
    FORWARD,
    MODES,
    PASSES,
    Case,
    assert_equal,
    case,
    forced,
    integers,
    other_configs,
    random_case,
)
from support.dots import runnable_dots
from support.draws import SMOOTH, TYPES, Draw


def convolution(draw):
    name = draw.pick(*PASSES)
    call = random_case(draw.rng, name)
    dtype = draw.pick(*TYPES, "uint8") if draw.chance(0.15) else call.args[0].dtype
    call = call.changed(draw.typed, dtype=dtype, workers=draw.pick(1, 1, 2, 3, 8))
    resizes.convolution(draw, call)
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


@contextmanager
def only_dot(draw, *terms):
    """Leaves the machine one of its dot products of these terms, and the one that all integers can use."""
    isa = fc.get_config()["isa"]
    known = runnable_dots(isa)
    chosen = [dot._replace(steps=1) for dot in known if dot.terms in terms]
    dots = (*([draw.pick(*chosen)] if chosen else []), *(dot for dot in known if dot.name == "int16"))
    with mock.patch.object(
        settings, "this_machine", return_value=machine.this_machine(isa)._replace(dots=dots)
    ):
        yield


def integer_convolution(draw):
    call = bytes_cases.random_case.__wrapped__(draw.number(0, 1 << 30))
    call = call._replace(arrays=tuple(map(draw.placed, call.arrays)))
    with only_dot(draw, "uint8", "int8", "int16"):
        resizes.integer_convolution(draw, call)
        for method in call.methods():
            options = {"method": method, "workers": draw.pick(1, 2, 3)}
            plan = fc.explain(getattr(fc, call.name), *call.arrays, **call.options, **options)
            for config in (plan.config, *other_configs(plan, 2, draw.rng)):
                with forced(plan, config):
                    bytes_cases.assert_same(call.run(**options), call.expected)
                draw.calls += 1


def bfloat16_convolution(draw):
    """Small integers are exact in bfloat16 too."""
    with only_dot(draw, "bfloat16"), fc.config_context(float32_math="bfloat16"):
        convolution(draw)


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
    first = draw.placed(integers(draw.rng, shape))
    shared = {"channels_last": last, "workers": draw.pick(1, 2, 3)}
    whole = fc.Chain(fc.Conv(w, bias, **options, **shared) for w, bias, options in layers)

    def layer_by_layer(x):
        for w, bias, options in layers:
            x = reference.conv(x, w, bias, channels_last=last, **options)
        return x

    expected = layer_by_layer(first)
    operand, out = draw.operand(expected.shape), draw.pick(None, draw.placed(np.full_like(expected, 77)))
    y = whole(first, post=fc.ops.add(operand), out=out)
    assert_equal(y.astype("f"), (expected + operand.astype("f")).astype("f"), note=whole)
    draw.calls += 1
    for x in resizes.images_near(draw, first, last):
        assert_equal(resizes.counted(draw, whole, x), layer_by_layer(x), note=(whole, x.shape))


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
    for x in (args[0], *resizes.images_near(draw, args[0], call.options["channels_last"])):
        try:
            expected, twin = reference.vjp(function, x, *args[1:], **options)
        except ValueError:
            assert x is not args[0]
            np.testing.assert_raises(ValueError, fc.vjp, function, x, *args[1:], **options)
            continue
        y, backward = resizes.counted(draw, fc.vjp, function, x, *args[1:], **options)
        dy = draw.placed(integers(draw.rng, y.shape, y.dtype))
        for got, wanted in zip((y, *backward(dy)), (expected, *twin(dy)), strict=True):
            if got is not None or wanted is not None:
                assert_equal(got, wanted, 0 if "post" in options else 3e-5, (call, x.shape))
        draw.calls += 1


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
    name, options["ceil_mode"] = draw.pick("max_pool", "avg_pool"), draw.chance(0.3)
    if name == "avg_pool":
        options["count_include_pad"] = draw.chance(0.5)
    elif draw.chance(0.3):
        options["dilation"] = [draw.number(1, min(4, n // taps)) for n, taps in zip(image, size, strict=True)]
    return Case(name, (x, size), options, post_error=1e-6)


def pool(draw):
    call = random_pool(draw)
    resizes.convolution(draw, call)
    call = draw.with_out(call)
    draw.every_solver(call, lambda method: call.run(method=method))


def random_recurrences(draw, cell, dtype):
    """A call, and then others with its weights and nearby steps and batches."""
    steps, batch, *sizes = (draw.number(1, most) for most in (draw.pick(5, 14), 14, 50, 50, 2))
    direction, seed = draw.pick(*DIRECTIONS), draw.number(0, 1 << 30)
    options = {"ragged": draw.chance(0.5), "batch_first": draw.chance(0.5), "dtype": dtype, "seed": seed}
    call = rnn_samples.sample(cell, steps, batch, *sizes, direction, **options)

    def others():
        for shape in resizes.shapes_near(draw, (steps, batch), (0, 1)):
            other = rnn_samples.sample(cell, *shape, *sizes, direction, **options)
            other.weights = call.weights
            for name in ("x", "dy", "state", "dstate", "attention", "lengths"):
                setattr(other, name, draw.guarded(getattr(other, name)))
            yield other

    return call, others()


def recurrence(draw):
    cell = draw.pick(*rnn_samples.CELLS)
    dtype = "float64" if cell == "relu" or draw.chance(0.3) else "float32"
    call, others = random_recurrences(draw, cell, dtype)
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
    options["method"] = draw.pick("auto", *call.explain().candidates)
    layer = call.layer(**options)
    for other in others:
        expected = other.both_passes(reference)
        rnn_samples.assert_close(resizes.counted(draw, other.both_passes, **options), expected)
        rnn_samples.assert_close(resizes.counted(draw, other.run_layer, layer), expected[0])


def integer_recurrence(draw):
    call, others = random_recurrences(draw, draw.pick(*rnn_samples.CELLS), "float32")
    dtype, axis = draw.pick(*bytes_cases.BYTES), draw.pick(None, 0)
    call.weights = {
        key: draw.placed(fc.Quantized.from_float(w, dtype, axis) if w.ndim == 2 else w)
        for key, w in call.weights.items()
    }
    expected = call.run(reference)
    call.x = draw.placed(call.x)

    def hold(result, expected=expected):
        """A value near a half may round the other way. That moves its own sample a little, and is rare."""
        rnn_samples.assert_close(result, expected, 0.05)
        errors = np.abs(result[0] - expected[0]).max((1 if call.options["batch_first"] else 0, 2))
        assert np.sum(errors > 1e-4) <= 2 + errors.size // 3
        draw.calls += 1

    with only_dot(draw, "uint8", "int8", "int16"):
        for method in call.explain().candidates:
            options = {"method": method, "workers": draw.pick(1, 2, 3)}
            plan = call.explain(**options)
            hold(call.run_layer(call.layer(**options)))
            for config in (plan.config, *other_configs(plan, 2, draw.rng)):
                with forced(plan, config):
                    hold(call.run(**options))
        layer = call.layer(workers=options["workers"])
        for other in others:
            hold(resizes.counted(draw, other.run_layer, layer), other.run(reference))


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


KINDS = (
    *[convolution] * 11,
    *[integer_convolution, gradient] * 2,
    *(bfloat16_convolution, pool, chain, stream, recurrence, integer_recurrence, descriptor),
)


@contextmanager
def cache_sizes(sizes):
    """With tiny caches, small arrays are cut into many blocks, as large ones are on a real CPU."""
    machine.this_machine.cache_clear()
    try:
        with mock.patch.object(machine, "_cache_sizes", return_value=sizes):
            yield
    finally:
        machine.this_machine.cache_clear()


def run_seed(seed, kinds=KINDS):
    """The kind of call that this seed drew, and the draw with its counts."""
    draw = Draw(seed)
    kind = draw.pick(*kinds)
    forget_programs()  # they were made for another seed's machine
    with ExitStack() as stack:
        stack.enter_context(fc.config_context(isa=draw.pick(*fc.available_isas())))
        if kind is chain or draw.chance(0.4):
            stack.enter_context(cache_sizes((8 << 10, draw.pick(16, 32, 128) << 10, 256 << 10)))
        if draw.side:
            stack.enter_context(guards.guarded_allocations(draw.side))
        try:
            kind(draw)
        except Exception as error:
            error.add_note(f"to repeat it, pass the same --kinds with --first {seed} --seeds 1")
            raise
    return kind.__name__, draw


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop after this time")
    parser.add_argument("--verbose", action="store_true", help="name each seed, to find one that crashes")
    parser.add_argument("--kinds", default="", help="only the kinds of call whose names match this pattern")
    args = parser.parse_args()
    kinds = [kind for kind in KINDS if re.search(args.kinds, kind.__name__)]
    if not kinds or args.seeds < 1:
        parser.error(f"give at least one seed, and one of: {', '.join({kind.__name__ for kind in KINDS})}")
    faulthandler.enable()
    team.check_scratch(True)
    calls, resized, end = Counter(), 0, time.monotonic() + args.seconds
    for seed in range(args.first, args.first + args.seeds):
        if args.verbose:
            print(seed, file=sys.stderr, flush=True)
        kind, draw = run_seed(seed, kinds)
        calls[kind] += draw.calls
        resized += draw.resized
        if time.monotonic() > end:
            break
    print(
        f"seeds {args.first} to {seed}: {calls.total()} calls ({resized} on resized programs) and no fault",
        dict(calls),
    )


if __name__ == "__main__":
    main()
