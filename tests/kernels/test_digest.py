"""The digest that tells whether memory has changed."""

import numpy as np
from support.kernels import fenced

from fastconv._solvers.digests import digester


def test_a_change_of_any_bit_changes_the_digest_and_the_threads_do_not(rng):
    arrays = [fenced(rng.integers(0, 256, size, np.uint8)) for size in (1, 1023, 1024, 16385, 300_002)]
    places = [array.ctypes.data for array in arrays], [array.size for array in arrays]
    digest = digester(*places, 2)
    seen = {first := digest().tobytes()}
    assert digester(*places, 1)().tobytes() == first
    for array in arrays:
        for at in {0, array.size - 1, *rng.integers(0, array.size, 100).tolist()}:
            array[at] ^= (bit := 1 << at % 8)
            found = digest().tobytes()
            assert found not in seen
            seen.add(found)
            array[at] ^= bit
    assert digest().tobytes() == first


def test_swapped_elements_and_flipped_signs_are_changes():
    w = np.zeros(8192, np.float32)
    w[0] = 1
    digest, seen = digester([w.ctypes.data], [w.nbytes], 1), set()
    for shift in (0, 1, 127, 128, 3840):
        w[:] = np.roll(w, shift)
        for _ in range(2):
            seen.add(digest().tobytes())
            np.negative(w, out=w)
    assert len(seen) == 10
