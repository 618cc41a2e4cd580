"""Block sizes and costs of convolution through the FFT."""
