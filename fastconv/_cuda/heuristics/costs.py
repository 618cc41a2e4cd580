"""Every fitted number of the cost model of CUDA devices. They come from timings on an H200."""

from fastconv._cuda.heuristics.launch import Rates

# The forward and transposed kernel

RATES = Rates(0.2, 0.44, 0.011, 27.0, 570.0, 1.5, 2.0, 0.58)
#: Instructions: for a thread's place, each trip of its loop, and each load, store and staged weight.
SETUP, TRIP, LOAD, STORE, STAGE = 5.3, 4.2, 8.6, 1.0, 58.0
#: Cycles of L1 for each line that a load or a store touches, and for each read of weights.
LOAD_LINE, STORE_LINE, WEIGHT_LINE = 0.83, 3.3, 0.2
#: Waits: for the staged weights, for each trip, and for each load.
STAGE_WAIT, TRIP_WAIT, LOAD_WAIT = 0.49, 0.47, 0.016
#: What more the memory takes if blocks share lines, if stores fill parts of sectors, and for halos.
NARROW, PARTIAL, HALO = 0.029, 0.054, 0.049
#: Registers: besides these, and for each sum, each weight of a window and each of its cells.
BASE_REGISTERS, LIVE_SUMS, LIVE_WEIGHTS, LIVE_CELLS = 18.0, 1.3, 0.4, 0.16

# The weight gradient

DW_RATES = Rates(0.23, 0.78, 0.014, 39.0, 1400.0, 1.6, 2.0, 0.016)
#: The cycles that each partial adds to the reduction.
DW_PARTIAL_CYCLES = 47.0
#: Instructions: for each box, walk down its rows, copy, run of pixels, and sum that a block writes.
DW_BOX, DW_WALK, DW_COPY, DW_RUN, DW_WRITE = 11.0, 22.0, 18.0, 38.0, 66.0
#: Instructions and cycles of shared memory for each sum that lanes add; and the latter for a read and a copy.
DW_ADD, DW_ADD_LINE, DW_READ_LINE, DW_COPY_LINE = 1.6, 0.78, 0.74, 1.4
#: Waits: for a block, and for each of its boxes with one buffer and with two.
DW_BLOCK_WAIT, DW_SINGLE_WAIT, DW_DOUBLE_WAIT = 2.9, 1.3, 0.23
#: What more the memory takes if blocks share lines, for halos, and for the partials.
DW_NARROW, DW_HALO, DW_PARTIALS = 0.49, 0.036, 5.7
#: Registers: besides these, and for each sum, each value of dy that a window meets, and each cell of a row.
DW_BASE_REGISTERS, DW_LIVE_SUMS, DW_LIVE_OUTPUTS, DW_LIVE_CELLS = 25.0, 1.2, 0.47, 0.0
