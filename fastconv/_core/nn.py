"""The descriptions of matrix products, and of passes that total some axes."""

from typing import NamedTuple

#: Operations for each element, where that is not 1.
_OPERATIONS = {
    "sum_square": 2,
    "softmax": 5,
    "log_softmax": 5,
    "layer_norm": 8,
    "group_norm": 8,
    "batch_norm": 4,
    "batch_moments": 3,
    "normalize": 4,
    "normalize_gradient": 8,
}


class MatmulProblem(NamedTuple):
    """`batch` products of (rows, depth) by (depth, columns). No size is zero."""

    batch: int  #: of b. Matrices of a that share a b count as more rows.
    rows: int
    depth: int
    columns: int
    dtype: str
    prepared: bool  #: b is a constant, and so is packed only once
    reads_a: bool  #: the tile can read a where it lies
    reads_b: bool
    writes_y: bool
    has_dense_columns: bool  #: vectors can be loaded from b along the depth

    @property
    def kind(self) -> str:
        return "matmul"

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 8

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.rows * self.depth * self.columns

    def __str__(self) -> str:
        sizes = f"{self.batch} x ({self.rows}, {self.depth}) @ ({self.depth}, {self.columns})"
        return f"matmul {self.dtype} {'prepared' if self.prepared else 'plain'} {sizes}"


class ReduceProblem(NamedTuple):
    """A reduction, a softmax or a norm: `lines` totals, each of `length` terms. No size is zero."""

    kind: str
    lines: int
    length: int
    across: bool  #: the lanes of a vector hold different lines
    dtype: str

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 8

    @property
    def flops(self) -> int:
        return self.lines * self.length * _OPERATIONS.get(self.kind, 1)

    def __str__(self) -> str:
        lanes = "kept" if self.across else "reduced"
        return f"{self.kind} {self.dtype} {self.lines} x {self.length}, lanes along a {lanes} axis"
