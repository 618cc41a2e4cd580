from collections.abc import Callable

def parallel_for(
    function: Callable[[int], None], tasks: int, workers: int, threads: int, flush_denormals: bool
) -> None: ...
