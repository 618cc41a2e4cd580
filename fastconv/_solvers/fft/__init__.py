"""The solvers of convolution through the FFT."""
