"""The solvers of 8-bit and bfloat16 products."""
