"""The solvers of the layers between the convolutions."""
