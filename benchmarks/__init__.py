"""Measurements of fastconv: ``python -m benchmarks`` lists them."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]

# NumPy's BLAS only checks results here, and its idle threads would spin beside the timed ones.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
