from collections.abc import Sequence
from typing import Any

from fastconv._kernels.runtime.kernel import Kernel

STACK_BOX: int

class BoxKernel: ...

def args_of(source: object) -> list[Any]: ...
def partitioned(
    sections: Sequence[object], operands: object, parts: Sequence[int], tasks: int, channels_outer: bool
) -> Kernel: ...
