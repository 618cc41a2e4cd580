from collections.abc import Sequence

from fastconv._kernels.runtime.kernel import Kernel

def interleaved(steps: Sequence[object]) -> tuple[Kernel, int, int]: ...
