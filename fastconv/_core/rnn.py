"""The description of a stack of recurrent layers, and of one pass through it."""

import re
from typing import NamedTuple

from fastconv._core.cells import CELLS, Cell

#: "concat" and "sum" are bidirectional.
DIRECTIONS = ("forward", "reverse", "concat", "sum")
#: The arrays that each direction of each layer may have, by PyTorch's names. A cell may add to them.
WEIGHT_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Network(NamedTuple):
    """A stack of layers. Direction ``d`` of layer ``l`` is its *slot* ``l * directions + d``."""

    cell: str
    inputs: int
    hidden: int
    layers: int = 1
    direction: str = "forward"
    projection: int = 0
    peephole: bool = False
    #: For `Quantized` matrices: "centred" if their zero points are the middle of their type, else "offset".
    integers: str = ""

    @property
    def traits(self) -> Cell:
        return CELLS[self.cell]

    @property
    def gates(self) -> int:
        return CELLS[self.cell].gates

    @property
    def directions(self) -> int:
        return 2 if self.direction in ("concat", "sum") else 1

    @property
    def size(self) -> int:
        """The width of `h`."""
        return self.projection or self.hidden

    @property
    def outputs(self) -> int:
        """The width of `y`."""
        return self.size * (2 if self.direction == "concat" else 1)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The widths of `h` and, in an LSTM, of `c`."""
        return (self.size, self.hidden) if self.traits.has_memory else (self.size,)

    def inputs_of(self, layer: int) -> int:
        return self.outputs if layer else self.inputs

    def shapes_of(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The shape of each kind of weight that one direction of a layer has."""
        rows = self.gates * self.hidden
        sizes = (rows, self.inputs_of(layer)), (rows, self.size), (rows,), (rows,)
        shapes: dict[str, tuple[int, ...]] = dict(zip(WEIGHT_KINDS, sizes, strict=True))
        if self.projection:
            shapes["weight_hr"] = (self.projection, self.hidden)
        if self.peephole:
            shapes["weight_peephole"] = (3 * self.hidden,)
        return shapes

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight, under its key."""
        return {
            weight_key(kind, layer, direction): shape
            for layer in range(self.layers)
            for direction in range(self.directions)
            for kind, shape in self.shapes_of(layer).items()
        }


def weight_key(kind: str, layer: int, direction: int) -> str:
    return f"{kind}_l{layer}{'_reverse' * direction}"


class RnnProblem(NamedTuple):
    """One pass through a network. `ragged` says that `lengths` is given; its values are not planned for."""

    network: Network
    steps: int
    batch: int
    dtype: str = "float32"
    ragged: bool = False
    attention: bool = False
    backward: bool = False
    bfloat16: bool = False  #: its products are made on this CPU's dot product for that type

    def __repr__(self) -> str:
        """As the keys of the tuning database spell it."""
        fields = self._fields if self.bfloat16 else self._fields[:-1]
        return f"RnnProblem({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    @property
    def kind(self) -> str:
        return "rnn_backward" if self.backward else "rnn"

    @property
    def itemsize(self) -> int:
        return 8 if self.dtype == "float64" else 4

    @property
    def flops(self) -> int:
        net = self.network
        depths = net.inputs + (net.layers - 1) * net.outputs + net.layers * net.size
        weights = net.directions * net.hidden * (net.gates * depths + net.layers * net.projection)
        return (4 if self.backward else 2) * self.steps * self.batch * weights

    def __str__(self) -> str:
        """The kind, the type, the cell, the sizes as benchdnn names them, and whatever is not the default."""
        net = self.network
        sizes = f"l{net.layers}t{self.steps}mb{self.batch}slc{net.inputs}dhc{net.hidden}"
        sizes += f"dic{net.projection}" if net.projection else ""
        words = [self.kind, "int8" if net.integers else self.dtype, net.cell, sizes]
        words += [net.direction] * (net.direction != "forward") + ["peephole"] * net.peephole
        return " ".join(words + ["ragged"] * self.ragged + ["attention"] * self.attention)


_NOTATION = (
    rf"(rnn|rnn_backward) (float32|float64) ({'|'.join(CELLS)}) "
    r"(?:l([1-9]\d*))?t(\d+)mb(\d+)slc([1-9]\d*)dhc([1-9]\d*)(?:dic([1-9]\d*))?((?: \S+)*)"
)


def parse_rnn_problem(text: str) -> RnnProblem:
    """The problem that prints as `text`."""
    found = re.fullmatch(_NOTATION, " ".join(text.split()))
    if found is None:
        raise ValueError(
            f"{text!r} is not a recurrent problem such as 'rnn float32 lstm l2t50mb32slc128dhc256 concat'; "
            f"the cells are {', '.join(CELLS)}"
        )
    kind, dtype, cell, *sizes, rest = found.groups()
    layers, steps, batch, inputs, hidden, projection = (int(number or 0) for number in sizes)
    words = rest.split()
    direction = next((word for word in words if word in DIRECTIONS), "forward")
    extras = CELLS[cell].extra_weights
    allowed = [direction, "ragged"] + ["peephole"] * ("weight_peephole" in extras)
    allowed += ["attention"] * CELLS[cell].takes_attention
    for word in words:
        if word not in allowed:
            raise ValueError(f"{text!r} cannot take {word!r}")
    if projection and "weight_hr" not in extras:
        raise ValueError(f"{text!r} has a projection (dic), which only an lstm can have")
    network = Network(cell, inputs, hidden, layers or 1, direction, projection, "peephole" in words)
    return RnnProblem(network, steps, batch, dtype, "ragged" in words, "attention" in words, kind != "rnn")
