"""Random recurrent calls, and comparisons of their nested results."""

from dataclasses import dataclass, field

import numpy as np

import fastconv as fc
from fastconv import reference
from fastconv._core.rnn import Network

#: Each cell's function and options, and what else its network has.
CELLS = {
    "tanh": ("rnn", {}),
    "relu": ("rnn", {"activation": "relu"}),
    "sigmoid": ("rnn", {"activation": "sigmoid"}),
    "lstm": ("lstm", {}),
    "lstm+peephole": ("lstm", {}),
    "lstm+projection": ("lstm", {}),
    "lstm+peephole+projection": ("lstm", {}),
    "gru": ("gru", {}),
    "gru+attention": ("gru", {}),
    "gru_reset_first": ("gru", {"linear_before_reset": False}),
    "gru_reset_first+attention": ("gru", {"linear_before_reset": False}),
}
METHODS = ("rnn_merged", "rnn_fused")


@dataclass
class Sample:
    name: str
    x: np.ndarray
    weights: dict
    state: object
    options: dict
    dy: np.ndarray
    dstate: object
    attention: tuple = ()
    lengths: object = None
    function: object = field(init=False)

    def __post_init__(self):
        self.function = getattr(fc, self.name)

    @property
    def arguments(self):
        return (self.x, self.weights, self.state, *self.attention)

    def run(self, library=fc, **options):
        return getattr(library, self.name)(*self.arguments, lengths=self.lengths, **self.options, **options)

    def both_passes(self, library=fc, **options):
        function = getattr(library, self.name)
        result, backward = library.vjp(
            function, *self.arguments, lengths=self.lengths, **self.options, **options
        )
        return result, backward(self.dy, self.dstate)

    def explain(self, **options):
        return fc.explain(self.function, *self.arguments, lengths=self.lengths, **self.options, **options)

    def layer(self, **options):
        return getattr(fc, self.name.upper())(self.weights, **self.options, **options)

    def run_layer(self, layer):
        attention = {"attention": self.attention[0]} if self.attention else {}
        return layer(self.x, self.state, self.lengths, **attention)

    def check(self, **options):
        """Hold the function and both passes of `vjp` to the reference, on every instruction set."""
        expected = self.both_passes(reference)
        for isa in fc.available_isas():
            with fc.config_context(isa=isa):
                assert_close(self.run(**options), expected[0])
                assert_close(self.both_passes(**options), expected)


def sample(
    cell, steps=5, batch=3, inputs=7, hidden=19, layers=1, direction="forward", *,
    ragged=False, batch_first=False, dtype="float32", seed=0,
):  # fmt: skip
    """A call with random arguments. Whatever lies past a sample's length is NaN."""
    rng = np.random.default_rng(seed)
    name, options = CELLS[cell]
    projection = (2 * hidden + 2) // 3 if "projection" in cell else 0
    net = Network(cell.split("+")[0], inputs, hidden, layers, direction, projection, "peephole" in cell)
    lengths = rng.integers(0, steps + 1, batch) if ragged else None

    def random(*shape, scale=1.0):
        return (scale * rng.uniform(-1, 1, shape)).astype(dtype)

    def sequence(*width):
        array = random(steps, batch, *width)
        if ragged:
            array[np.arange(steps)[:, None] >= lengths] = np.nan
        return np.ascontiguousarray(array.swapaxes(0, 1)) if batch_first else array

    def state():
        parts = tuple(random(layers * net.directions, batch, size) for size in net.state_sizes)
        return parts if name == "lstm" else parts[0]

    weights = {
        key: random(*shape, scale=1.5 / shape[1] ** 0.5 if len(shape) == 2 else 0.5)
        for key, shape in net.weight_shapes().items()
    }
    merge = "sum" if direction == "sum" else "concat"
    options = {**options, "batch_first": batch_first, "reverse": direction == "reverse", "merge": merge}
    attention = (np.abs(sequence()),) if "attention" in cell else ()
    return Sample(
        name, sequence(inputs), weights, state(), options, sequence(net.outputs), state(), attention, lengths
    )


def leaves(tree, path=""):
    """The arrays and Nones of nested tuples and dicts, by their path."""
    if not isinstance(tree, tuple | dict):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, branch in branches for k, v in leaves(branch, f"{path}/{key}").items()}


def assert_close(actual, expected, tolerance=None):
    """The same structure, shapes and types, and values within a share of each array's largest."""
    actual, expected = leaves(actual), leaves(expected)
    assert actual.keys() == expected.keys()
    for path, wanted in expected.items():
        got = actual[path]
        if wanted is None:
            assert got is None, path
            continue
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), path
        share = tolerance if tolerance is not None else 1e-12 if wanted.dtype == np.float64 else 1e-5
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        largest = max(1.0, np.abs(wanted).max(initial=0))
        assert np.abs(got - wanted).max(initial=0) <= share * largest, path


def assert_same(actual, expected):
    assert_close(actual, expected, tolerance=0)
