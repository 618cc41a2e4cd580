"""Each op: its attributes, the checks of its inputs, and the description of its outputs."""
