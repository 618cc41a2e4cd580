"""Writes ONNX nodes for a random opset, choosing at random among the ways to write the same thing."""

import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

OPSETS = (9, 10, 11, 12, 13, 14, 17, 18, 20)
#: The opset at which each of these attributes became an input.
INPUTS_SINCE = {
    "Clip": 11,
    "Pad": 11,
    "Slice": 10,
    "ReduceSum": 13,
    "Split": 13,
    "Squeeze": 13,
    "Unsqueeze": 13,
}
INPUTS_SINCE |= dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin"), 18)


@dataclass(frozen=True)
class Tensor:
    name: str
    channels: int
    grid: object
    #: How many times it has been enlarged, which is limited to keep the graph quick.
    growth: int = 0


class RandomNodes:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.opset = self.pick(OPSETS)
        self.nodes, self.initializers, self.weights = [], [], {}

    def chance(self, odds):
        return self.random.random() < odds

    def constant(self, value):
        array = np.asarray(value)
        tensor = numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array)
        if self.chance(0.2):
            return self.node("Constant", value=tensor)
        tensor.name = f"c{len(self.initializers)}"
        self.initializers.append(tensor)
        return tensor.name

    def weight(self, *shape, scale=0.5):
        """Often one that another node has too."""
        if (shape, scale) not in self.weights or self.chance(0.6):
            self.weights[shape, scale] = self.constant(self.rng.standard_normal(shape) * scale)
        return self.weights[shape, scale]

    def node(self, operator, *inputs, outputs=1, **attributes):
        names = [
            x if isinstance(x, str) else x.name if isinstance(x, Tensor) else self.constant(x) for x in inputs
        ]
        results = [f"v{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return results if outputs > 1 else results[0]

    def versioned(self, operator, x, moved, **attributes):
        """`moved` holds what is an attribute in old opsets and an input in new ones."""
        if self.opset < INPUTS_SINCE[operator]:
            return self.node(operator, x, **moved, **attributes)
        return self.node(operator, x, *moved.values(), **attributes)

    def either_way(self, operator, a, b):
        return self.node(operator, *self.random.sample([a, b], 2))

    def cut(self, x, starts, ends, axes):
        return self.versioned("Slice", x, {"starts": starts, "ends": ends, "axes": axes})

    def size(self, x, axis):
        """As a vector of one element, in one of the ways that exporters write it."""
        shape = self.node("Shape", x)
        if self.chance(0.5):
            return self.cut(shape, [axis], [axis + 1], [0])
        return self.versioned("Unsqueeze", self.node("Gather", shape, axis), {"axes": [0]})

    def mean(self, x, axes):
        return self.versioned("ReduceMean", x, {"axes": axes})
