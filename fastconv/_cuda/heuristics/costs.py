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
#: Against other solvers, what more it takes if its weights are not staged, and so soon fall out of L1.
UNSTAGED_MARGIN = 1.5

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

# Both implicit GEMMs

#: Instructions for each walk down a box's rows, each piece that is copied, and each load that is waited for.
GEMM_WALK, GEMM_COPY, GEMM_GATHER = 6.8, 7.3, 2.1
#: Cycles of L1 for each line that a copy touches, and the waits for each load that is not asynchronous.
GEMM_COPY_LINE, GEMM_GATHER_WAIT = 0.8, 0.14

# That of forward and transposed passes

GEMM_RATES = Rates(0.37, 0.76, 0.006, 27.0, 240.0, 5.1, 1.7, 0.23, 0.55)
#: Without tensor cores; and a margin, since the model of `sliding` overrates its time on wide groups.
GEMM_PLAIN_RATES = Rates(0.22, 0.74, 0.01, 28.0, 490.0, 1.2, 1.7, 0.23)
GEMM_PLAIN_MARGIN = 1.3
#: Instructions: for a warp's place, an entry of a table, and a store.
GEMM_SETUP, GEMM_TABLE, GEMM_STORE = 6.8, 20.0, 18.0
#: Instructions: for a step's row tile, for rounding a chunk to TF32, and for a tile without tensor cores.
GEMM_ROW, GEMM_ROUND, GEMM_FMA = 0.65, 3.8, 18.0
#: Cycles of L1: for a column tile; without tensor cores, for a row and a column tile; for a stored sector.
GEMM_WEIGHT_LINE, GEMM_PLAIN_LINE, GEMM_PLAIN_WEIGHT_LINE, GEMM_STORE_LINE = 2.8, 3.5, 7.1, 1.1
#: Waits for a box and for a step's weights, and what more the memory takes if blocks share lines.
GEMM_STAGE_WAIT, GEMM_STEP_WAIT, GEMM_NARROW = 1.4, 0.033, 0.14
#: Cycles of the packing: for its launch, and for each weight of a processor.
PACK_CYCLES, PACK_WEIGHT_CYCLES = 3900.0, 0.35

# That of the weight gradient

GEMM_DW_RATES = Rates(0.082, 0.81, 0.036, 30.0, 860.0, 1.9, 1.7, 0.12, 2.4)
#: Instructions: for a box, a step, a tile's factors as matrices and as TF32's words, and a tile's stores.
GEMM_DW_BOX, GEMM_DW_STEP, GEMM_DW_MATRICES, GEMM_DW_WORDS, GEMM_DW_WRITE = 97.0, 32.0, 2.5, 15.0, 11.0
#: Waits: for a block, and for each of its boxes with one buffer and with two.
GEMM_DW_BLOCK_WAIT, GEMM_DW_SINGLE_WAIT, GEMM_DW_DOUBLE_WAIT = 4.3, 1.5, 0.54
#: What more the memory takes if blocks share lines.
GEMM_DW_NARROW = 0.23
#: The reduction: cycles for each partial, passes over its memory, and the partials that writing dw is worth.
GEMM_DW_PARTIAL_CYCLES, GEMM_DW_PARTIALS, GEMM_DW_SCATTER = 33.0, 1.0, 21.0
