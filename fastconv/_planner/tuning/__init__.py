"""Measures the candidates of a problem, and stores the winners."""
