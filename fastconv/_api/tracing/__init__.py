"""Records a Python function of arrays as a graph, by calling it with tracers."""
