"""Each kernel source, compiled once per instruction set and type."""
