"""How filters lie on the kernels' axes, and how their work is cut."""
