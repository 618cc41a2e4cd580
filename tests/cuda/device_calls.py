"""Runs the convolution cases of the CPU's tests on a device, real or emulated."""

import sys

import numpy as np
from support.convolutions import Case, as_tuple, assert_equal, forced, other_configs, random_case

import fastconv as fc
from fastconv._api.post import PostOp


def to_device(value):
    """An argument with the same values in the same memory order."""
    if isinstance(value, fc.Quantized):
        return fc.Quantized(to_device(value.values), value.scale, value.zero_point, value.axis)
    if isinstance(value, PostOp):
        return value.makers[value.name](*map(to_device, value.args))
    if isinstance(value, list) and any(isinstance(item, PostOp) for item in value):
        return [*map(to_device, value)]
    if not isinstance(value, np.ndarray):
        return value
    order = np.argsort([-abs(stride) for stride in value.strides], kind="stable")
    dense = value.transpose(order).astype(value.dtype.newbyteorder("="), order="C")
    return sys.modules["cupy"].asarray(dense).transpose(np.argsort(order).tolist())


def to_host(result):
    return tuple(array.get() for array in as_tuple(result))


def moved(call):
    args = [np.array(arg) if isinstance(arg, list) else arg for arg in call.args]
    options = {name: to_device(value) for name, value in call.options.items()}
    return Case(call.name, tuple(map(to_device, args)), options)


def hold(call, result, note=""):
    assert_equal(to_host(result), call.expected, note=f"{call}\n{note}")
    for array in as_tuple(result):  # the pool hands this memory out again
        array[...] = 99


def check(call, configs=0, **options):
    """Hold each solver, and `configs` of its other configs, exactly to the reference."""
    there = moved(call)
    for plan in there.plans(**options):
        hold(call, there.run(method=plan.method, **options), plan)
        for config in other_configs(plan, configs, np.random.default_rng(plan.flops)) if configs else ():
            with forced(plan, config):
                hold(call, there.run(method=plan.method, **options), config)


def wide_case(rng, name, dtype):
    """A random case that has the channels and the padding of an implicit GEMM."""
    while True:
        call = random_case(rng, name, dtype)
        w_shape = call.args[2] if name == "conv_backward_weights" else call.args[1].shape
        folds = name == "conv_backward_data" and call.options["padding_mode"] != "zeros"
        phases = np.prod(call.options["stride"]) if name in ("conv_transpose", "conv_backward_data") else 1
        if min(w_shape[0] // call.options["groups"], w_shape[1]) >= 4 and phases <= 32 and not folds:
            return call


def check_default(call, there=None):
    """One kernel only: each costs a compilation."""
    hold(call, (there or moved(call)).run())
