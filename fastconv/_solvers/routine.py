"""What a forward or transposed solver builds, and how kernels are given their boxes."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from fastconv._heuristics.staging import Window
from fastconv._kernels.runtime.program import PostList
from fastconv._solvers.conv.phases import View

Array = NDArray[Any]
#: A kernel's address, and its constants.
Kernel = tuple[int, bytes]
#: The pack of a program that has neither weights nor bias.
NO_WEIGHTS = None, None


class Routine(Protocol):
    """Packs weights, and runs one planned problem with them."""

    @property
    def pack_key(self) -> Hashable:
        """Routines of one layer with equal keys can share a pack."""

    @property
    def writes_once(self) -> bool:
        """Whether it writes each output once, so that an operand may be the result itself."""

    def pack(self, w: Array, bias: Array | None) -> Any:
        """`w` and `bias` are flat, dense and of the arithmetic's type. The pack may borrow them."""

    def run(self, x: Array, y: Array, axes: bytes, packed: Any, post: PostList | None) -> None:
        """Compute y. `axes` says which of the five axes each dimension of x and y is."""


class Step(NamedTuple):
    """One kernel over one view of y, as `Program` reads it."""

    kernel: Kernel
    window: Window
    extent: tuple[int, ...]
    unit: tuple[int, ...]
    y_view: View = View()
    weights_offset: int = 0  #: in bytes
    bias_offset: int = 0
