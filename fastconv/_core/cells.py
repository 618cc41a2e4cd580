"""What the rest of the library must know of each recurrent cell. rnn/cell_loops.pyx has their arithmetic."""

from typing import NamedTuple


class Cell(NamedTuple):
    """A step multiplies `x` and `h` by `gates` blocks of weights, and then runs the cell's kernel."""

    function: str  #: the public function that runs it; the cells of "rnn" are its activations
    gates: int = 1
    saved: int = 0  #: values of each unit that the backward kernel needs, besides the states
    has_memory: bool = False  #: the state is a pair (h, c)
    #: How many of the last gates multiply, in place of `h`, what the others' kernel has left. They have a
    #: second kernel, named with "_late".
    late_gates: int = 0
    #: The state product is more than added to the input product, so the two have different gradients.
    separate_products: bool = False
    extra_weights: tuple[str, ...] = ()  #: that it may have, besides the two matrices and their biases
    takes_attention: bool = False


#: By the names of their kernels. Pickles and tuning records hold these names.
CELLS = {
    "tanh": Cell("rnn"),
    "relu": Cell("rnn"),
    "sigmoid": Cell("rnn"),
    "lstm": Cell("lstm", 4, saved=4, has_memory=True, extra_weights=("weight_hr", "weight_peephole")),
    "gru": Cell("gru", 3, saved=4, separate_products=True, takes_attention=True),
    "gru_reset_first": Cell("gru", 3, saved=3, late_gates=1, takes_attention=True),
}
