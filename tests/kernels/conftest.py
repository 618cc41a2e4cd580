import pytest
from support.kernels import Variant

from fastconv._core.isa import REAL_TYPES


@pytest.fixture(params=REAL_TYPES)
def variant(request, isa):
    """Runs a test on every instruction set and type."""
    return Variant(isa, request.param)
