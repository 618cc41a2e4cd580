"""The heuristics on machines that are only described."""

from itertools import islice, product

import numpy as np
import pytest

from fastconv._core.machine import Machine
from fastconv._core.problem import WIDTH, ConvProblem, Order
from fastconv._heuristics.boxes import fit_cache
from fastconv._heuristics.conv.depthwise import VectorConfig, VectorTiling
from fastconv._heuristics.fft import lengths as fft_lengths
from fastconv._heuristics.threads import even_block, thread_balance
from fastconv._solvers.registry import FAMILIES

MACHINES = {
    "server": Machine("avx512", 64, 32, 48 << 10, 2 << 20, 256 << 20, 64),
    "laptop": Machine("avx2", 32, 16, 32 << 10, 256 << 10, 8 << 20, 6),
    "phone": Machine("baseline", 16, 32, 32 << 10, 128 << 10, 1 << 20, 4),
}


def image_layer(batch, inputs, outputs, size, kernel, stride=1, groups=1):
    output = (size - 1) // stride + 1
    shapes = [(1, n, n) for n in (size, output, kernel, stride, 1)]
    return ConvProblem("forward", batch, inputs, outputs, *shapes, (0, kernel // 2, kernel // 2), groups)


PROBLEMS = {
    "first": image_layer(1, 3, 64, 448, 7, 2),
    "early": image_layer(1, 64, 64, 224, 3),
    "late": image_layer(32, 512, 512, 7, 3),
    "pointwise": image_layer(16, 256, 1024, 14, 1),
    "depthwise": image_layer(16, 96, 96, 112, 3, 2, groups=96),
    "photo": image_layer(1, 3, 3, 3000, 11, groups=3),
}


def passes(layer):
    for inner in (False, True):
        forward = PROBLEMS[layer]._replace(x_order=Order(inner), y_order=Order(inner))
        yield from (forward, forward.adjoint(), forward._replace(kind="weights"))


def applying(problem, machine):
    return [solver for solver in FAMILIES[problem.kind].solvers if solver.why_not(problem, machine) is None]


def cheapest(problem, machine):
    alone = machine._replace(threads=1)
    choices = [(solver, next(solver.configs(problem, alone))) for solver in applying(problem, alone)]
    return min(choices, key=lambda choice: choice[0].cost(problem, choice[1], alone))


each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
each_layer = pytest.mark.parametrize("layer", PROBLEMS)


@each_machine
@each_layer
def test_every_config_has_a_cost_and_a_schedule(machine, layer):
    alone = machine._replace(threads=1)
    for problem in passes(layer):
        for solver in applying(problem, alone):
            default = next(solver.configs(problem, alone))
            assert default == next(solver.configs(problem, machine))
            for config in (default, *islice(solver.configs(problem, alone), 1, 4)):
                schedule = solver.schedule(problem, config, machine)
                assert 0 < solver.cost(problem, config, alone) < np.inf
                assert 1 <= schedule.workers <= machine.threads
                assert schedule.scratch_bytes % 64 == 0


@each_machine
@each_layer
def test_large_layers_keep_the_threads_busy_in_little_scratch(machine, layer):
    for problem in passes(layer):
        solver, config = cheapest(problem, machine)
        schedule = solver.schedule(problem, config, machine)
        busy = schedule.workers * schedule.balance
        assert busy >= 0.6 * min(machine.threads, 16 if problem.kind == "weights" else 64), (
            problem,
            schedule,
        )
        assert schedule.scratch_bytes <= 8 * machine.l2 + (1 << 20), (problem, schedule)


@each_machine
def test_a_tiny_layer_wakes_no_team(machine):
    problem = image_layer(1, 4, 4, 4, 3)
    solver, config = cheapest(problem, machine)
    assert solver.schedule(problem, config, machine).workers == 1


@each_machine
def test_depthwise_lanes_follow_the_memory_order(machine):
    planar, _, _, interleaved, _, _ = passes("depthwise")
    assert cheapest(interleaved, machine)[0].name == "depthwise_channels"
    assert (
        cheapest(planar._replace(stride=(1, 1, 1), output=planar.size), machine)[0].name == "depthwise_width"
    )


def test_sliding_depthwise_tiles_keep_rows_whole():
    problem = image_layer(1, 32, 32, 200, 3, groups=32)._replace(x_order=Order(True), y_order=Order(True))
    config = VectorConfig(chunk=3, band_kb=64, sweep=1024, staged=0)
    assert fit_cache(VectorTiling(problem, config, MACHINES["laptop"]._replace(threads=1))).box[WIDTH] == 200


def test_blocks_and_threads_share_evenly():
    assert [even_block(100, 64), even_block(100, 64, 16), even_block(5, 64, 4)] == [50, 64, 8]
    assert [thread_balance(8, 4), thread_balance(9, 4), thread_balance(1, 4)] == [1, 0.75, 0.25]


@each_machine
def test_the_fft_skips_no_block_that_is_cheapest(machine, rng):
    for _ in range(30):
        channels, size, kernel = (int(rng.choice(c)) for c in ((1, 1, 3, 12), range(40, 2000), range(5, 40)))
        forward = image_layer(
            int(rng.integers(1, 4)), channels, channels, size, kernel, int(rng.choice((1, 1, 2)))
        )
        for problem in (forward, forward.adjoint(), forward._replace(kind="weights")):
            assert fft_lengths.cheapest(problem, machine) == fft_lengths.candidates(problem, machine)[0], (
                problem
            )


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_a_bound_that_spares_a_search_is_below_its_result_and_near_it(machine):
    """A bound above the cost would hide the best solver, and one far below it would spare nothing."""
    layers = [image_layer(*sizes) for sizes in product((1, 9), (1, 16), (1, 24), (12, 70, 500), (3, 15, 41))]
    shares = [
        bound / solver.cost(problem, next(solver.configs(problem, machine.alone())), machine.alone())
        for layer in layers
        for problem in (layer, layer._replace(kind="weights"))
        for solver in FAMILIES[problem.kind].solvers
        if not solver.why_not(problem, machine) and (bound := solver.least_cost(problem, machine.alone()))
    ]
    assert len(shares) >= len(layers)
    assert max(shares) <= 1
    assert np.median(shares) > 0.3
