"""Runs functions on `Value`s as compiled calls."""

import numpy as np

from fastconv._graph.graph import HostNode
from fastconv._graph.ops import shape
from fastconv._planner.cache import compiled


class Call:
    """``build(graph, *values)`` as a function of arrays. `nodes` are those of the latest trace."""

    def __init__(self, build):
        def whole(graph, *values):
            y = build(graph, *values)
            self.nodes = list(graph.nodes)
            is_new = y.memory.slot is None and not y.is_constant and y.offset == 0
            return y if is_new and min(y.spec.strides, default=1) > 0 else shape.copy(graph, y)

        self.compiled = compiled(whole)

    def __call__(self, *arrays):
        return self.compiled.run(arrays, None, {})

    @property
    def uses_host(self):
        return any(isinstance(node, HostNode) for node in self.nodes)


def shuffled(rng, array):
    """The same values in a random memory order, some axes with gaps or backwards."""
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 1, 2, -1], array.ndim)
    room = np.zeros([array.shape[i] * abs(steps[i]) for i in order], array.dtype).transpose(np.argsort(order))
    view = room[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = array
    return view


def random_bits(rng, sizes, dtype):
    """Any bit pattern that the type has, signalling NaNs too."""
    dtype = np.dtype(dtype)
    cells = rng.integers(0, 2 if dtype.kind == "b" else 256, int(np.prod(sizes)) * dtype.itemsize, np.uint8)
    return cells.view(dtype).reshape(sizes)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()
