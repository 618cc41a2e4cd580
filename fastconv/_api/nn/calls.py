"""What the functions of this package share."""

from typing import Any

from numpy.typing import ArrayLike

from fastconv._api.inputs import as_array, as_out
from fastconv._api.post import Post, as_ops, joined, quantized_type
from fastconv._core.dtypes import Array
from fastconv._kernels.calls.cache import Compiled


def optional(name: str, value: ArrayLike | None) -> Array | None:
    return None if value is None else as_array(name, value)


def run(function: Compiled, arrays: tuple[Any, ...], post: Post, out: Any, options: dict[str, Any]) -> Any:
    """The graph gets the arrays and then the instructions of `post`. `options` has a ``dtype``."""
    instructions, template = ((), None) if post is None else joined(as_ops(post))
    out = None if out is None else as_out(out)
    if template is None:
        return function.run((*arrays, instructions), out, options)
    options["dtype"] = quantized_type(template, options["dtype"], out)
    return template._with(function.run((*arrays, instructions), out, options))
