"""The solvers of recurrent layers."""
