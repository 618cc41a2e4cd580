"""Tiles and blocks of the CUDA kernels, for a described device."""
