"""Block sizes and costs of forward and transposed convolution."""
