from collections.abc import Callable
from typing import Any

def run_tasks(function: Callable[[int], object], tasks: int, target: Any) -> None: ...
