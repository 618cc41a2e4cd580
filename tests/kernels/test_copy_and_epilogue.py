"""The loops that copy, stage and apply post-ops, against NumPy, around the length of a vector."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.kernels import around, fenced, offsets

from fastconv._kernels.primitives.opcodes import Opcode

FLOATS = ("float32", "float64", "float16", ml_dtypes.bfloat16)
TYPES = (*FLOATS, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
#: The axes, from the outermost in memory.
PLANAR, CHANNELS_LAST = ORDERS = (0, 1, 2, 3, 4), (0, 2, 3, 4, 1)
NUMPY_MODES = {
    "ZEROS": "constant",
    "REFLECT": "reflect",
    "REPLICATE": "edge",
    "CIRCULAR": "wrap",
    "SYMMETRIC": "symmetric",
}


@pytest.fixture
def primitives(variant):
    return variant.table("primitives.table.Primitives", "primitives/copy_loops", "primitives/epilogue_loops")


def laid_out(values, order, gap=0):
    """A fenced copy, and its memory, which has `gap` more elements before each innermost run."""
    shape = [values.shape[axis] for axis in order]
    filler = 99 if values.dtype.kind in "iub" else np.nan
    memory = fenced(np.full((*shape[:-1], gap + shape[-1]), filler, values.dtype))
    array = memory[..., gap:].transpose(np.argsort(order))
    array[...] = values
    return array, memory


def shapes(variant):
    sizes = (1, *around(variant.lanes), 2 * variant.lanes + 1)
    return [(2, channels, 1, 2, width) for channels, width in product(sizes, sizes)]


def check_copy(variant, primitives, source, dtype, order, gap):
    target, memory = laid_out(np.full(source.shape, np.nan if dtype in FLOATS else 77, dtype), order, gap)
    primitives.copy(variant.tensor(target), variant.tensor(source), offsets(source.shape))
    expected = laid_out(source.astype(dtype), order, gap)[1]
    assert_array_equal(
        memory.astype(float), expected.astype(float), str((source.shape, source.strides, order))
    )


@pytest.mark.parametrize("gap", [0, 1])
def test_a_copy_between_any_orders(variant, primitives, rng, gap):
    for shape, source_order, order in product(shapes(variant), ORDERS, ORDERS):
        source = laid_out(rng.random(shape).astype(variant.dtype), source_order, gap)[0]
        for view in source, source[..., ::-1], source[..., ::2], np.broadcast_to(source[:, :1], shape):
            check_copy(variant, primitives, view, variant.dtype.name, order, gap)


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_a_copy_converts(variant, primitives, rng, dtype):
    for width, order in product((1, *around(variant.lanes, 4 * variant.lanes), 1025), ORDERS):
        values = rng.integers(0 if np.dtype(dtype).kind in "ub" else -100, 100, (1, 3, 1, 2, width))
        check_copy(variant, primitives, fenced(values.astype(dtype)), variant.dtype.name, order, 1)
        if dtype in FLOATS:
            check_copy(variant, primitives, fenced((values / 4).astype(variant.dtype)), dtype, order, 1)


@pytest.mark.parametrize("mode", NUMPY_MODES)
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_staging_pads_and_splits_a_row_by_its_stride(variant, primitives, rng, mode, stride):
    """The region has one row and two cells of padding in front, and ends beyond x too."""
    axis_of, fill = variant["runtime.window.Axis"], fenced(np.array([7], variant.dtype))
    for shape, source_order, order in product(shapes(variant), ORDERS, ORDERS):
        x = laid_out(rng.random(shape).astype(variant.dtype), source_order)[0]
        count = (*shape[:3], shape[3] + 2, -(-(shape[4] + 3) // stride))
        pads = ((0, 0),) * 3 + ((1, 1), (2, count[4] * stride - shape[4] - 2))
        padded = np.pad(x, pads, NUMPY_MODES[mode], **({"constant_values": 7} if mode == "ZEROS" else {}))
        first, memory = laid_out(np.full(count, np.nan, variant.dtype), order)
        segments, steps = variant.nans(stride, *memory.shape), [step // x.itemsize for step in first.strides]
        axes = [
            axis_of(size=size, kernel=1, stride=1, dilation=1, segments=1, spacing=1, step=step)
            for size, step in zip(shape[2:], steps[2:], strict=True)
        ]
        axes[2].kernel = axes[2].stride = axes[2].segments = axes[2].spacing = stride
        axes[2].segment_step = memory.size
        window = variant["runtime.window.Window"](
            axis=tuple(axes),
            mode=variant[f"runtime.window.{mode}"],
            batch_step=steps[0],
            channel_step=steps[1],
        )
        primitives.stage(segments, variant.tensor(x), window, variant.box(count, (0, 0, 0, -1, -2)), fill)
        for i, segment in enumerate(segments):
            assert_array_equal(
                segment, padded[..., i::stride].transpose(order), str((shape, source_order, order))
            )


#: The opcode, alpha and beta, and the value as a function of x and the operand.
POST_OPS = (
    ("CLIP", -0.5, 1.0, lambda x, a: np.clip(x, -0.5, 1)),
    ("ADD", -2.0, 0.0, lambda x, a: x - 2 * a),
    ("MUL", 0.0, 0.0, np.multiply),
    ("MAXIMUM", 0.0, 0.0, np.maximum),
    ("PRELU", 0.0, 0.0, lambda x, a: np.where(x < 0, a * x, x)),
    ("TANH", 0.0, 0.0, lambda x, a: np.tanh(x)),
    ("SILU", 0.0, 0.0, lambda x, a: x / (1 + np.exp(-x))),
)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("first", range(len(POST_OPS) + 1))
def test_the_epilogue_applies_the_remaining_ops_to_its_box_alone(variant, primitives, rng, in_place, first):
    codes = [variant["runtime.boxes.Instruction"](code=Opcode[name]) for name, *_ in POST_OPS]
    instructions = (type(codes[0]) * len(codes))(*codes)
    view = variant["runtime.tensor.View"](scale=(1,) * 5, along=PLANAR)
    for i, (shape, order) in enumerate(product(shapes(variant), ORDERS)):
        start, whole = (0, 1, 0, 0, 1), (shape[0], shape[1] + 1, *shape[2:4], shape[4] + 1)
        inside = tuple(slice(at, None) for at in start)
        y = laid_out(np.full(whole, np.nan, variant.dtype), order)[0]
        values = rng.uniform(-2, 2, shape).astype(variant.dtype)
        operand = laid_out(rng.uniform(-2, 2, whole).astype(FLOATS[i % 3]), ORDERS[rng.integers(2)])[0]
        operand = np.broadcast_to(operand[:1, :, :, :1, :1], whole) if i % 5 == 0 else operand
        sums = y[inside] if in_place else laid_out(values, ORDERS[rng.integers(2)])[0]
        sums[...], expected = values, np.full(whole, np.nan)
        expected[inside], tensors = values, []
        for j, (name, alpha, beta, function) in enumerate(POST_OPS):
            if j >= first:
                expected[inside] = function(expected[inside], operand[inside].astype(float))
            tensors += [variant.tensor(np.full((1,) * 5, number)) for number in (alpha, beta)]
            tensors.append(
                type(tensors[0])() if name in ("CLIP", "TANH", "SILU") else variant.tensor(operand)
            )
        args = (type(tensors[0]) * len(tensors))(*tensors)
        post = variant["runtime.boxes.Post"](count=len(codes), instructions=instructions, args=args)
        call = variant["runtime.boxes.Call"](y=variant.tensor(y), post=post, view=view)
        primitives.epilogue(call, variant.box(shape, start), variant.tensor(sums), first)
        assert_allclose(y, expected, 0, variant.tolerance, err_msg=str((shape, order)))
