"""The algorithms of CUDA devices."""
