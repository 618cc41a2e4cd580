from fastconv._kernels.runtime.kernel import Kernel

def scatterer(
    outer: int, count: int, size: int, run: int, outer_parts: int, size_parts: int, has_taps: bool
) -> Kernel: ...
