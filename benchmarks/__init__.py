"""Measurements of fastconv: the race against its peers, the other bars, and the asv suite."""

import os

# NumPy's BLAS only checks results here, and its idle threads would spin beside the timed ones.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
