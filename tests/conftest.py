import numpy as np
import pytest

import fastconv as fc
from fastconv._kernels import team

team.check_scratch(True)


@pytest.fixture(params=fc.available_isas())
def isa(request):
    """Runs a test on every instruction set that this machine has."""
    with fc.config_context(isa=request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
