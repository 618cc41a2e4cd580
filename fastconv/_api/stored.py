"""What prepared layers keep of their arguments, and the format in which they pickle it."""

from typing import Any

import numpy as np

from fastconv._core.quantized import Quantized

#: Of layers, chains and the states of streams. tests/test_stored_data.py spells it out.
PICKLE_FORMAT = 1


def check_pickle_format(what: str, found: object) -> None:
    if found != PICKLE_FORMAT:
        raise ValueError(
            f"this {what} was pickled in format {found!r}, but this release reads format {PICKLE_FORMAT}; "
            "upgrade fastconv"
        )


def frozen(array: Any, copy: bool = True) -> Any:
    """A read-only copy or view of an array or a `Quantized`."""
    if isinstance(array, Quantized):
        return array._with(frozen(array.values, copy))
    result = np.array(array, order="C") if copy else array.view()
    result.flags.writeable = False
    return result
