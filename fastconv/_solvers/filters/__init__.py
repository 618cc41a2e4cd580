"""Solvers of image and signal filters."""
