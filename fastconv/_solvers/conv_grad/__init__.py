"""The solvers of the gradients of convolution."""
