"""Checks and normalises arguments; holds the public functions and the prepared layers."""
