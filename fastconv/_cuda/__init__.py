"""The convolution functions on arrays of a CUDA device."""
