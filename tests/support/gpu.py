"""Whether tests can run on a CUDA device."""

from functools import cache


@cache
def missing_gpu():
    """Why there is no GPU to test on; None if there is one."""
    try:
        import cupy

        cupy.zeros(1)
    except (ImportError, RuntimeError) as error:
        return f"needs CuPy and a CUDA device: {error}"
    return None
