"""Convolution and recurrence on dot products of 8- and 16-bit terms."""
