"""How each kind of problem is run on the CPU during a search. The caller's arrays are never seen."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from fastconv._core.problem import ConvProblem, IntegerProblem
from fastconv._core.quantized import Quantized
from fastconv._core.rnn import RnnProblem, weight_key
from fastconv._kernels.rnn.ranks import Ranks
from fastconv._planner import plan_for
from fastconv._planner.tuning.samples import TOLERANCE, Array, RnnSample, in_order, noise, rnn_sample
from fastconv._planner.tuning.search import Run, Trial
from fastconv._solvers.conv_grad.padding import ALL_AXES
from fastconv._solvers.int8.tables import BYTES, Scaling
from fastconv._solvers.protocol import Problem
from fastconv._solvers.rnn.backward import Arguments
from fastconv._solvers.rnn.packs import Slots

#: A problem with larger arrays is not searched: the caller's own may be mapped from disk.
MOST_BYTES = 1 << 30
_TIME_FIRST = (b"\0\1\2", b"\0\1\2", b"\0\1")


def _images(problem: ConvProblem) -> tuple[Array, Array]:
    """x and y."""
    return (
        in_order((problem.batch, problem.in_channels, *problem.size), problem.dtype, problem.x_order, 0),
        in_order((problem.batch, problem.out_channels, *problem.output), problem.dtype, problem.y_order, 1),
    )


def _forward(problem: ConvProblem) -> Trial:
    x, y = _images(problem)
    w = noise((problem.weight_count,), problem.dtype, 2)
    bias = noise((problem.out_channels,), problem.dtype, 3)
    for array in (x, w) if problem.bfloat16 else ():  # so that rounding them changes nothing
        array.view(np.uint32)[...] &= 0xFFFF0000

    def bind(routine: Any) -> Run:
        if problem.prepared:
            return partial(routine.run, x, y, ALL_AXES, routine.pack(w, bias), None)
        routine.pack(w, bias)  # the first also builds its tables
        return lambda: routine.run(x, y, ALL_AXES, routine.pack(w, bias), None)

    return Trial([y], bind)


def _integers(problem: IntegerProblem) -> Trial:
    """With the usual ending, whose bytes are the same from every solver."""
    conv, channels = problem.conv, problem.conv.out_channels
    x, y = (image.view(np.uint8) for image in _images(conv._replace(dtype="int8")))
    w = Quantized(noise((conv.weight_count,), "int8", 2), 1, int(not problem.is_centred))
    scaling = Scaling(
        BYTES, 1, False, np.zeros(channels, np.int32), np.full(channels, 0.01), np.zeros(channels)
    )

    def bind(routine: Any) -> Run:
        weights, sums = routine.pack(w)
        packed = weights, routine.tables(sums, scaling)

        def run() -> None:
            if routine.fill is not None:
                routine.fill.run(y, y, ALL_AXES, (None, None), None)
            routine.run(x, y, ALL_AXES, packed, None)

        return run

    return Trial([y], bind)


def _weights(problem: ConvProblem) -> Trial:
    x, dy = _images(problem)
    dw = noise((problem.out_channels, problem.group_inputs, *problem.kernel), problem.dtype, 2)
    dbias = noise((problem.out_channels, 1, 1, 1, 1), problem.dtype, 3)
    return Trial([dw, dbias], lambda routine: partial(routine, x, dy, ALL_AXES, dw, dbias))


def _slots(problem: RnnProblem, weights: dict[str, Array]) -> Slots:
    net = problem.network
    return [
        {kind: weights[weight_key(kind, layer, direction)] for kind in net.shapes_of(layer)}
        for layer in range(net.layers)
        for direction in range(net.directions)
    ]


def _like(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(noise(array.shape, array.dtype.name, 0) for array in arrays)


def _forward_arguments(problem: RnnProblem, sample: RnnSample) -> tuple[list[Array], tuple[Any, ...]]:
    """The outputs, and what `Forward.run` takes after the weights."""
    y, *result = outputs = list(_like((sample.dy, *sample.states)))
    ranks = Ranks(sample.lengths, problem.steps, problem.batch)
    return outputs, (sample.x, y, sample.states, tuple(result), sample.attention, _TIME_FIRST, ranks)


def _recurrence(problem: RnnProblem) -> Trial:
    sample = rnn_sample(problem)
    slots, (outputs, arguments) = _slots(problem, sample.weights), _forward_arguments(problem, sample)
    return Trial(
        outputs,
        lambda routine: partial(routine.run, (routine.pack(0, slots), routine.pack(1, slots)), *arguments),
    )


def _through_time(problem: RnnProblem) -> Trial:
    sample = rnn_sample(problem)
    slots, (_, arguments) = _slots(problem, sample.weights), _forward_arguments(problem, sample)
    forward = plan_for(problem._replace(backward=False), workers=1, measure=False)._routine
    tape = forward.new_tape(sample.x, arguments[-1])
    forward.run(slots, *arguments, tape)
    (dx,), dgiven = _like((sample.x,)), _like(sample.states)
    dweights = dict(zip(sample.weights, _like(tuple(sample.weights.values())), strict=True))
    dattention = None if sample.attention is None else np.empty_like(sample.attention)
    given = (slots, tape, arguments[-1], sample.attention, sample.dy, sample.states)
    wanted = (dx, _slots(problem, dweights), dgiven, dattention)

    def run(routine: Any) -> None:
        if dattention is not None:
            dattention.fill(0)
        routine.run(Arguments(*given, *wanted))

    outputs = [dx, *dgiven, *dweights.values(), *([] if dattention is None else [dattention])]
    return Trial(outputs, lambda routine: partial(run, routine))


def _elements(problem: Any) -> int:
    if isinstance(problem, IntegerProblem):
        return _elements(problem.conv) // 4
    if isinstance(problem, RnnProblem):
        net = problem.network
        per_token = (
            net.inputs
            + net.outputs
            + problem.backward * net.layers * net.directions * (2 * net.gates + 3) * net.hidden
        )
        first, later = (sum(map(prod, net.shapes_of(layer).values())) for layer in (0, 1))
        states = net.layers * problem.batch * sum(net.state_sizes)
        per_direction = first + (net.layers - 1) * later + states
        return problem.steps * problem.batch * per_token + net.directions * per_direction
    cells = problem.in_channels * prod(problem.size) + problem.out_channels * prod(problem.output)
    return int(problem.batch * cells + problem.weight_count)


def array_bytes(problem: Problem) -> int:
    """The size of a problem's arguments and results."""
    return _elements(problem) * np.dtype(problem.dtype).itemsize


#: The kinds of problem that can be searched.
TRIALS: dict[str, Callable[[Any], Trial]] = {
    "forward": _forward,
    "transposed": _forward,
    "integer": _integers,
    "weights": _weights,
    "rnn": _recurrence,
    "rnn_backward": _through_time,
}


def can_try(problem: Problem) -> bool:
    if problem.kind not in TRIALS or problem.dtype not in TOLERANCE or not problem.flops:
        return False
    return array_bytes(problem) <= MOST_BYTES
