"""Fits the polynomials behind `gelu`, and prints them for _kernels/primitives/activations.pxd. Needs mpmath.

float32: for t >= 0, the normal distribution's tail beyond t is 1 / (2 * P(t) ** 16). P is a minimax fit for
the error of the tail times max(1, t).

float64: for t >= 0, erfc(t) = exp(-t * t) * P(v) / (t + 3), with v = (t - 3) / (t + 3) in [-1, 1).
P interpolates at Chebyshev points, in 50-digit arithmetic.
"""

import mpmath
import numpy as np
from scipy.special import ndtr

mpmath.mp.dps = 50


def print_minimax(name: str, x: np.ndarray, y: np.ndarray, weight: np.ndarray, terms: int) -> None:
    """Lawson's method, with the constant term fixed so that the value at 0 is exact."""
    constant = y[x == 0][0]
    powers = np.vander(x / x.max(), terms)[:, :-1] * weight[:, None]
    wanted, emphasis = (y - constant) * weight, np.ones_like(x)
    for _ in range(500):
        root = np.sqrt(emphasis)
        fit = np.linalg.lstsq(powers * root[:, None], wanted * root)[0]
        error = np.abs(powers @ fit - wanted)
        emphasis *= error / error.mean() + 1e-9
        emphasis /= emphasis.mean()
    print(f"{name}, largest weighted error {error.max():.1e}:")
    print(", ".join(f"{c:.9e}" for c in (*fit / x.max() ** np.arange(terms - 1, 0, -1), constant)))


def scaled_erfc(v: mpmath.mpf) -> mpmath.mpf:
    t = 3 * (1 + v) / (1 - v)
    return mpmath.erfc(t) * mpmath.exp(t * t) * (t + 3)


t = np.linspace(0, 7, 2801)
root = (2 * ndtr(-t)) ** (-1 / 16)
print_minimax("float32 P", t, root, 16 * ndtr(-t) / root * np.maximum(1, t), 8)
coefficients, error = mpmath.chebyfit(scaled_erfc, [-1, 0.81], 23, error=True)
print(f"float64 P, largest error {mpmath.nstr(error, 2)}:")
print(", ".join(mpmath.nstr(c, 17, min_fixed=0, max_fixed=0) for c in coefficients))
