"""Every fitted number of the cost model. ``python -m benchmarks.fit_costs`` fits them again.

They are in cycles, unless their names say otherwise. Read them as ``costs.NAME`` when they are needed, so that
the script can vary them.
"""

# Threads and boxes

# Packing and elementwise ops

# Dense convolution

# Depthwise convolution

# Winograd

# The FFT

# Weight gradients

# Dot products of 8- and 16-bit terms

# Recurrent layers

# Pools and chains
