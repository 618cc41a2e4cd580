"""The back end of `torch.compile`, which PyTorch finds through the package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fastconv.interop.torch._compile import dynamo
from fastconv.interop.torch._compile.graphs import CompiledGraph


def backend(module: fx.GraphModule, examples: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Replace each run of operators that fastconv has by a call of one network."""
    if options:
        raise ValueError(f"the back end fastconv takes no {' and no '.join(options)}")
    return CompiledGraph(module, examples, *dynamo.origin())


dynamo.trace_recurrent_modules_for(backend)
