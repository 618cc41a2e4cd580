"""The steps that make an integer convolution's tables, which take its sums to real numbers or to bytes."""

from itertools import accumulate
from typing import cast

import numpy as np

from fastconv._core.dtypes import FLOAT64, type_name
from fastconv._core.problem import CHANNEL
from fastconv._core.quantized import range_of
from fastconv._graph.graph import Node
from fastconv._graph.ops.quantized import IntegerConv, by_groups, counts_steps, rounding
from fastconv._graph.post import OPCODES, on_axes, with_value
from fastconv._graph.values import TensorSpec, Value
from fastconv._heuristics.int8.conv import WORD
from fastconv._heuristics.threads import CACHE_LINE, round_up
from fastconv._solvers.builder import Builder
from fastconv._solvers.conv.packing import Packed
from fastconv._solvers.int8.packing import WordPacker
from fastconv._solvers.nn.elementwise import dense_as, sweep

#: The inputs of an `IntegerConv`.
X, W, BIAS, X_SCALE, X_ZERO, W_SCALE, W_ZERO, Y_SCALE, Y_ZERO = range(9)


def fill_with_real_bias(node: Node, program: Builder) -> None:
    """Set every output to what it is if no product reaches it. float64 holds any int32 bias."""
    bias, y, post = node.inputs[BIAS], node.outputs[0], on_axes(node.post, node.axes)
    if y.spec.is_empty:
        return
    if counts_steps(bias) and type_name(y.dtype) != "int32":
        scales = by_groups(node.input(W_SCALE), cast(IntegerConv, node.op).options)
        units = Value.new(TensorSpec.dense(scales.shape, FLOAT64))
        sweep(program, scales, units, "float64", [with_value("MUL", node.input(X_SCALE))])
        each = units.view(node.input(BIAS).shape, [FLOAT64.itemsize]).on_axes(bytes([CHANNEL]))
        post = [with_value("MUL", each), *post]
    if node.inputs[Y_SCALE]:
        post = [*post, *rounding(node.input(Y_SCALE), node.input(Y_ZERO))]
    x = Value.number(0) if bias is None else bias.on_axes(bytes([CHANNEL]))
    sweep(program, x, y.on_axes(node.axes), "float64", post)


def pack_integers(program: Builder, node: Node, packer: WordPacker) -> Packed:
    """Only the last step, which is short, depends on the scales and zero points of x and y."""
    module, (phase, layout) = program.module("int8/scaling", "float32"), packer.pairs[0]
    x, bias, scale, y = node.input(X), node.inputs[BIAS], node.input(W_SCALE), node.outputs[0]
    words, sums = packer.pack(program, node.input(W), node.input(W_ZERO))
    # If a phase's channels are cells of one channel of y, each of those has a row.
    rows = 1 if phase.first_taps is None else packer.whole.out_channels
    channels = max(own.problem.out_channels for own, _ in packer.pairs)
    pitch = round_up(channels + module.ROW_OVERHANG, CACHE_LINE // WORD)
    is_signed = x.dtype.kind == "i"
    flip = 128 * (is_signed != (layout.terms == "int8"))
    only_clips = all(step.code == OPCODES["CLIP"] for step in node.post)
    fixed = {
        "lanes": packer.bias_at[-1] // WORD,
        "channels": channels,
        "entries": rows * pitch,
        "largest_sum": cast(IntegerConv, node.op).largest_sum,
        "counts_steps": counts_steps(bias),
        "is_exact": type_name(y.dtype) == "int32",
    }
    scaling = fixed | {
        "may_fuse": only_clips,
        "clips": len(node.post) * only_clips,
        "x_flip": flip,
        "x_shift": (flip if is_signed else -flip) - layout.middle,
        "y_least": range_of(y.dtype)[0] if node.inputs[Y_SCALE] else 0,
    }

    def gather(program: Builder, target: Value) -> None:
        entries = np.arange(pitch) % channels if phase.first_taps is None else np.arange(rows).repeat(pitch)
        count = int(scale.shape[0]) if scale.shape else 1
        kernel = module.gather(scaling, np.concatenate(packer.channels, axis=None), entries, count)
        args = [dense_as(program, scale, FLOAT64), bias and dense_as(program, bias, FLOAT64), target]
        program.step(kernel, args)

    sources, size = [scale, bias] if bias else [scale], module.constants_bytes(scaling)
    constants = program.packed((packer.key, *fixed.values()), sources, size, gather)
    numbers = node.inputs[X_SCALE : X_ZERO + 1], node.inputs[Y_SCALE : Y_ZERO + 1]
    bounds = [bound for step in node.post if only_clips for bound in (step.alpha, step.beta)]
    sizes = module.HEADER_BYTES, packer.bias_at[-1], rows * pitch * WORD, rows * pitch * WORD
    *offsets, size = accumulate((round_up(own, CACHE_LINE) for own in sizes), initial=0)

    def tabulate(program: Builder, target: Value) -> None:
        program.step(*module.tables(scaling, constants, sums, *numbers, *map(target.after, offsets), bounds))

    sources += [node.input(W), node.input(W_ZERO), *filter(None, (*numbers[0], *numbers[1])), *bounds]
    tables = program.packed((packer.key, *scaling.values()), sources, size, tabulate)
    header, starts, *factors = (tables.view([rows], [pitch * WORD], at) for at in offsets)
    return Packed(words, starts, packer.weights_at, packer.bias_at, [header, *factors])
