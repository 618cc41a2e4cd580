"""The solvers of forward and transposed convolution."""
