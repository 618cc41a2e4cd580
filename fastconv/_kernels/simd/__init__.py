"""The vector layer, and its mathematical functions."""
