"""One checked and planned convolution of `Quantized` input and weights."""

from functools import cached_property
from math import gcd, inf, prod
from typing import Any, NamedTuple

import numpy as np

from fastconv._api.call import Described, apart_from, checked_bias
from fastconv._api.dispatch import Request
from fastconv._api.exactness import largest
from fastconv._api.inputs import Array, DType, apart, as_array, checked_out, is_float, type_name
from fastconv._api.post import RELU, Op, Program, instructions_of
from fastconv._api.quantize import Quantize
from fastconv._core.problem import ConvProblem, IntegerProblem, Order
from fastconv._core.quantized import Quantized, range_of
from fastconv._graph.ops.geometry import Geometry, Options
from fastconv._kernels.runtime.program import PostList
from fastconv._planner import plan_for
from fastconv._solvers.int8.tables import BYTES, EXACT, QUANTIZED, REALS, IntegerRoutine, Scaling

#: No sum of this many products of bytes passes the range of int32.
SAFE_TERMS = 33_025


def counts_steps(bias: Array | None, x_is_quantized: bool = True) -> bool:
    """Whether the bias of `Quantized` weights is in units of ``x.scale * w.scale``, as integers must be."""
    if bias is None or is_float(bias.dtype):
        return False
    if type_name(bias.dtype) != "int32" or not x_is_quantized:
        raise TypeError(
            "with Quantized w, an integer bias counts in units of x.scale * w.scale, so it must be int32 and "
            f"x must be Quantized; got a bias of {bias.dtype}{'' if x_is_quantized else ' and a real x'}. "
            "For real values, pass floats"
        )
    return True


class IntegerWeights:
    """Checked weights and bias. `scales` and the biases have a value for each output channel."""

    def __init__(self, w: Quantized, bias: Any, options: Options) -> None:
        axis, channels = int(options.transposed), options.channels[1]
        if w.axis not in (None, axis):
            raise ValueError(f"w has its scales along axis {w.axis}, but its output channels are axis={axis}")
        self.w, self.bias, self.options = w, checked_bias(bias, channels), options
        self.counts_steps = counts_steps(self.bias)
        self.is_centred = w._is_centred()

    @cached_property
    def scales(self) -> Array:
        repeats = self.options.channels[1] if self.w.axis is None else self.options.groups**self.w.axis
        return np.tile(self.w.scale, repeats)

    @cached_property
    def largest_sum(self) -> int:
        """A bound on the sums, for any input."""
        kernel, stride, dilation, _ = self.options.window
        if self.options.transposed:  # an output meets the taps of one stride phase
            kernel = tuple(-(-k * gcd(s, d) // s) for k, s, d in zip(kernel, stride, dilation, strict=True))
        terms = self.options.channels[0] // self.options.groups * prod(kernel)
        if terms <= SAFE_TERMS or not self.w.values.size:
            return 255 * 255 * min(terms, SAFE_TERMS)
        sizes = np.abs(self.w._centred(np.int16))
        if self.options.transposed:
            sizes = sizes.reshape(self.options.groups, -1, *sizes.shape[1:]).swapaxes(1, 2)
        return 255 * int(sizes.reshape(len(self.scales), -1).sum(axis=1, dtype=np.int64).max())

    @cached_property
    def largest_exact(self) -> int:
        """A bound on the sums with their int32 bias."""
        return self.largest_sum + int(largest(self.bias))

    def real_bias(self, x_scale: float) -> Array:
        """In float64."""
        if self.bias is None:
            return np.zeros(len(self.scales))
        bias: Array = self.bias.astype(np.float64) * (self.scales * x_scale if self.counts_steps else 1)
        return bias


class _Ending(NamedTuple):
    """What the kernel needs to know of the post-ops before it runs."""

    quantize: tuple[float, int] | None  #: the scale and zero point
    bounds: tuple[float, float] | None  #: those of the ops before it, if they only clip


def _ending_of(ops: list[Op], program: Program) -> _Ending:
    if not ops or not isinstance(last := ops[-1], Quantize):
        return _Ending(None, None)
    low, high = -inf, inf
    for code, least, most, *_ in program[: -len(last.instructions)]:
        if code != RELU.code:
            return _Ending(last.args[:2], None)
        low, high = min(max(low, least), most), min(max(high, least), most)
    return _Ending(last.args[:2], (low, high))


def describe_integers(
    geometry: Geometry,
    x: Quantized,
    weights: IntegerWeights,
    dtype: DType,
    out: Array | None,
    method: object,
    workers: object,
    prepared: bool = False,
) -> Described:
    frame = geometry.frame
    x_order = frame.order(as_array("x", x.values), type_name(x.dtype))
    if out is None:
        y_order = Order(x_order.channels_inner)
    else:
        y_order = frame.order(checked_out(out, frame.shape(geometry.y)), type_name(out.dtype))
    conv = ConvProblem(*geometry.problem[:12], "float32", x_order, y_order, prepared, True)
    request = Request(IntegerProblem(conv, weights.is_centred), method, workers)
    return Described(geometry, dtype, request, conv, out is not None)


class IntegerCall:
    """It keeps no array."""

    def __init__(self, described: Described) -> None:
        geometry, problem = described.geometry, described.problem
        self.dtype, self.axes, self.channels = described.dtype, geometry.frame.axes, geometry.y.channels
        self.allocate = described.allocator()
        self.shape = self.allocate.shape
        plan = described.request.plan()
        self.routine: IntegerRoutine | None = None if geometry.is_empty else plan._routine
        if self.routine is None:
            alone = problem._replace(kind="bias", dtype="float64")
            self.fill = plan_for(alone, workers=described.request.workers)._routine
        else:
            self.fill = self.routine.fill


class _Bound(NamedTuple):
    """All that depends on the input's scale and zero point, and on the ending."""

    key: tuple[float, int, _Ending]
    mode: int
    packed: tuple[Array, Array] | None
    bias: tuple[None, Array]  #: for outputs that no tap reaches


class PackedCall:
    """A call with its weights. It remembers the tables of its last run, since scales seldom change."""

    def __init__(
        self, call: IntegerCall, weights: IntegerWeights, packed: tuple[Array, Array] | None
    ) -> None:
        self.call, self._weights, self._packed = call, weights, packed
        self._bound: _Bound | None = None
        self._repeat: tuple[Any, ...] = (None,)

    def repeat(self, x: Quantized, ops: list[Op]) -> Array:
        """`run` into a new array, with the same `ops` every time."""
        last = self._repeat
        if last[0] != x._scale or last[1] != x._zero_point:
            bound, _, post = self._prepare(x, ops)
            if self.call.routine is None or self.call.fill is not None:
                return self.run(x, ops, None)
            own = PostList(post, self.call.axes) if post else None
            last = self._repeat = x._scale, x._zero_point, self.call.routine.run, bound.packed, own
        y: Array = self.call.allocate()
        last[2](x._values, y, self.call.axes, last[3], last[4])
        return y

    def run(self, x: Quantized, ops: list[Op], out: Array | None) -> Array:
        call, values, (bound, program, post) = self.call, x.values, self._prepare(x, ops)
        if out is None:
            y = call.allocate()
        else:
            y = out if out.flags.writeable else checked_out(out, call.shape)
            values = apart(values, out)
            program = tuple([apart_from(out, instruction, call.fill is None) for instruction in program])
            post = program[: len(post)]
        if bound.mode == EXACT and not (y.dtype.isnative and y.flags.aligned):
            exact = np.empty_like(y, np.int32)
            y[...] = self.run(x, ops, exact)
            return y
        if call.fill is not None and y.size:
            call.fill.run(y, y, call.axes, bound.bias, PostList(program, call.axes))
        if call.routine is not None and bound.packed is not None:
            call.routine.run(values, y, call.axes, bound.packed, PostList(post, call.axes) if post else None)
        return y

    def _prepare(self, x: Quantized, ops: list[Op]) -> tuple[_Bound, Program, Program]:
        """Also the instructions of all the ops, and the first few, which the kernel's tables do not cover."""
        program = instructions_of(ops, self.call.shape, self.call.channels)
        key, bound = (x.scale, x.zero_point, _ending_of(ops, program)), self._bound
        if bound is None or bound.key != key:
            with np.errstate(all="ignore"):
                scaling, routine = self._scaling(x, key[2]), self.call.routine
            packed = None
            if routine is not None and self._packed is not None:
                packed = self._packed[0], routine.tables(self._packed[1], scaling)
            bias = scaling.starts.astype(float) if scaling.mode == EXACT else self._weights.real_bias(x.scale)
            bound = self._bound = _Bound(key, scaling.mode, packed, (None, bias))
        if bound.mode == QUANTIZED:
            return bound, program, program[: -len(ops[-1].instructions)]
        return bound, program, program if bound.mode == REALS else ()

    def _scaling(self, x: Quantized, ending: _Ending) -> Scaling:
        weights, channels = self._weights, self.call.channels
        multipliers, starts, offsets = (
            weights.scales * x.scale,
            np.zeros(channels, np.int32),
            np.zeros(channels),
        )
        is_exact, room = type_name(self.call.dtype) == "int32", (1 << 31) - 1 - weights.largest_sum
        if weights.counts_steps and weights.bias is not None:
            # A bias that could take a sum past the range of int32 is added later, as a real number.
            early = (weights.bias <= room) & (weights.bias >= -room)
            starts = np.where(early, weights.bias, starts)
            offsets = np.where(early, 0, weights.bias) * multipliers
        elif weights.bias is not None:
            offsets = weights.real_bias(x.scale)
        mode = EXACT if is_exact else REALS
        scaling = Scaling(mode, x.zero_point, x.dtype.kind == "i", starts, multipliers, offsets)
        if ending.quantize is None:
            return scaling
        scale, zero = ending.quantize[0], ending.quantize[1] - range_of(self.call.dtype)[0]
        reach = (np.abs(starts.astype(float)) + weights.largest_sum) * multipliers + np.abs(offsets)
        if ending.bounds is None or not (reach < 2.0**30 * scale).all():
            return scaling._replace(mode=QUANTIZED, rounding=(zero, 0, 255), factor=1 / scale)
        low, high = (round(min(max(bound / scale, -zero), 255 - zero)) + zero for bound in ending.bounds)
        return scaling._replace(
            mode=BYTES, multipliers=multipliers / scale, offsets=offsets / scale, rounding=(zero, low, high)
        )
