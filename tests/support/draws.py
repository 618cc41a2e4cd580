"""The fuzzer's random choices: how arrays lie in memory, their types, post-ops, solvers and configs."""

import ml_dtypes
import numpy as np

import fastconv as fc
from support import guards
from support.convolutions import DISGUISES, channels_inner, forced, integers, other_configs, pick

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
        self.resized = 0  #: calls that ran a program which was made for another size
        self.side = pick(self.rng, None, *guards.SIDES)

    def pick(self, *choices):
        return pick(self.rng, *choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def placed(self, array):
        """The same values, lying in memory in any way."""
        if isinstance(array, fc.Quantized):
            return fc.Quantized(self.placed(array.values), array.scale, array.zero_point, array.axis)
        if self.chance(0.3) and array.dtype.kind != "V":
            array = self.pick(*DISGUISES, *[channels_inner] * 2 * (array.ndim > 2))(array)
        return self.guarded(array)

    def guarded(self, value):
        return guards.guarded(value, self.side) if self.side else value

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
