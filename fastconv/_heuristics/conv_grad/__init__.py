"""Block sizes and costs of the gradients of convolution."""
