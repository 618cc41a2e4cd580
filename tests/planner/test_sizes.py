"""Symbolic sizes: compiled code computes what Python would, or else finds that the program does not fit."""

import operator

import numpy as np
import pytest

from fastconv._core.dtypes import BYTE
from fastconv._core.sizes import LIMIT, Formulas, greater, lesser, peek
from fastconv._graph.values import TensorSpec, Value
from fastconv._kernels.calls.frame import Shape
from fastconv._planner.cache import compiled

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, lesser, greater, max]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def drawn_function(seed, sizes):
    """Arithmetic with branches, which takes ints and sizes alike."""
    rng, values = np.random.default_rng(seed), [*sizes, 3, -2]
    for _ in range(8):
        a, b, c = (values[i] for i in rng.integers(len(values), size=3))
        operation, other = (OPERATIONS[i] for i in rng.integers(len(OPERATIONS), size=2))
        if COMPARISONS[rng.integers(len(COMPARISONS))](a, c):
            operation = other
        values.append(operation(a, b or 7) % 1009 - 500)
    return [value % 5 for value in values[-4:]]


@pytest.mark.parametrize("seed", range(30))
def test_formulas_give_what_python_gives(seed):
    function = compiled(lambda graph, sizes: Value.new(TensorSpec.dense(drawn_function(seed, sizes), BYTE)))
    for sizes in np.random.default_rng(seed).integers(-6, 30, (40, 2)).tolist():
        assert list(function.run((Shape(sizes),), None, {}).shape) == drawn_function(seed, sizes)


def test_a_comparison_narrows_the_range_and_a_conversion_pins_it():
    formulas = Formulas([10, 20])
    first, second = formulas.size(1), formulas.size(2)
    assert 2 <= (first + 1) // 4 < 5
    assert peek(second) == 20
    assert formulas.ranges[1] == (7, 18)
    assert formulas.ranges[2] == (-LIMIT, LIMIT)
    assert (len(range(second)), formulas.ranges[2]) == (20, (20, 20))
