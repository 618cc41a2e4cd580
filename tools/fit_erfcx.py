"""Fits the polynomials behind `gelu`, and prints them for fastconv/_kernels/activations.pxd.

For t >= 0, erfc(t) = exp(-t * t) * P(v) / (t + 3), with v = (t - 3) / (t + 3) in [-1, 1).
P interpolates at Chebyshev points, in 50-digit arithmetic. Needs mpmath.
"""

import mpmath

mpmath.mp.dps = 50


def scaled_erfc(v: mpmath.mpf) -> mpmath.mpf:
    t = 3 * (1 + v) / (1 - v)
    return mpmath.erfc(t) * mpmath.exp(t * t) * (t + 3)


for terms, digits in ((9, 9), (23, 17)):
    coefficients, error = mpmath.chebyfit(scaled_erfc, [-1, 0.81], terms, error=True)
    print(f"{terms} terms, largest error {mpmath.nstr(error, 2)}:")
    print(", ".join(mpmath.nstr(c, digits, min_fixed=0, max_fixed=0) for c in coefficients))
