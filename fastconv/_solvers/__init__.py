"""The algorithms. Each decides whether and how it can run a problem, and lowers a node to steps."""
