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
#: To join a vector to a sum, to a maximum, and to a maximum with its winner; and until the next join can start.
POOL_ADD, POOL_MAX, POOL_WINNER, POOL_LATENCY = 1.0, 1.5, 5.0, 3
#: To read an element where it lies; to stage a run, besides its cells; and to finish a piece, for each channel.
POOL_READ, POOL_RUN, POOL_PIECE = 0.1, 100, 50
#: With lanes along channels: to start up to four vectors of an output, and each row of their window.
POOL_PIXEL, POOL_PIXEL_ROW = 12, 5
#: With lanes along the width: to start a plane, a line, a vector and a single output; and to load a vector.
POOL_PLANE, POOL_LINE, POOL_VECTOR, POOL_STEP, POOL_LOAD = 30, 20, 4, 6, 0.5
#: For a gradient: a window's share of a cell, and each vector of it; a vector of dx; and a dilated window.
POOL_SHARE, POOL_SHARE_VECTOR, POOL_GRADIENT_VECTOR, POOL_GRADIENT_WINDOW = 8, 3, 8, 30
