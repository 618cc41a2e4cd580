"""The tiles and loops that every family of kernels shares."""
