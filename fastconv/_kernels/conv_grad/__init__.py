"""The gradients of convolution."""
