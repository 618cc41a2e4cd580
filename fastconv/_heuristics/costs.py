"""Every fitted number of the cost model. ``python -m benchmarks fit-costs`` fits them again.

They are in cycles, unless their names say otherwise. Read them as ``costs.NAME`` when they are needed, so
that the script can vary them.
"""

# Threads and boxes
TEAM_CYCLES = 6000.0  #: waking a team and waiting for it again
BOX_CYCLES = 500.0  #: finding a box and setting a kernel up for it
CUT_ROWS_FACTOR = 1.02  #: threads that share a row share cache lines too
IDLE_WEIGHT = 0.3  #: idle threads are certain and the cost of smaller boxes is not, so they count more

# The core and its caches
FMAS_PER_CYCLE = 2.0
LOADS_PER_CYCLE = 1.8
INSTRUCTIONS_PER_CYCLE = 3.7
FMA_LATENCY_CYCLES = 4.0
L2_BYTES_PER_CYCLE = 48.0
MEMORY_BYTES_PER_CYCLE = 6.0  #: at most, where L3 is quicker
MEMORY_RATE_FACTOR = 0.8  #: the share of that rate which a pass reaches
TRAFFIC_FACTOR = 0.6  #: the share of the time to bring in x and y that nothing hides

# Copies between an array and scratch
COPY_ROW_CYCLES = 4.0
COPY_VECTOR_CYCLES = 2.0
COPY_SCALAR_CYCLES = 1.0  #: an element that is not part of a vector
GATHER_CYCLES = 3.0  #: an element of one channel of a channels-last array
TRANSPOSE_VECTOR_CYCLES = 6.0
TRANSPOSE_ELEMENT_CYCLES = 0.1  #: more for each lane of it
TRANSPOSE_START_CYCLES = 12.0  #: a row that is transposed element by element
TRANSPOSE_SCALAR_CYCLES = 1.3  #: each of those elements
PHASE_CYCLES = 0.25  #: more for an element that is sorted into its stride phase
PHASE_SCALAR_CYCLES = 1.2  #: the least for one, if no shuffle does that

# Packing and elementwise ops
PACK_START_CYCLES = 4000.0  #: for a call that does not keep its pack
PACK_CYCLES = 1.0  #: one weight
PACK_GATHER_FACTOR = 3.0  #: weights that are gathered one by one, for a stride phase
ELEMENTWISE_VECTOR_CYCLES = 8.0  #: one vector through a few post-ops

# Dense convolution
SUM_CYCLES = 2.0  #: starting, storing and finding one row of one vector of a tile
TAP_CYCLES = 3.0  #: one turn of the loop over taps, in a tile of 20 sums
LONE_TAP_CYCLES = 200.0  #: setting up a tap that is added by itself
RELOAD_CYCLES = 3.0  #: loading and storing a vector of sums for such a tap
DENSE_PIXEL_CYCLES = 2.0  #: finding a pixel's input
DENSE_GROUP_CYCLES = 300.0  #: each group of a box
DENSE_STAGE_CYCLES = 600.0  #: starting to stage its input
DENSE_EXPOSED_FACTOR = 0.2  #: the share of the lesser of arithmetic and fetching that is not hidden
PLANAR_FACTOR = 1.25  #: kernels with lanes along pixels fall this much further short of their counts
PLANAR_GROUP_CYCLES = 900.0
PLANAR_PASS_CYCLES = 80.0  #: one pass over a line's sums
PLANAR_SPLIT_BYTES = 48.0  #: an unaligned vector of this size costs two loads
SCATTER_ADD_CYCLES = 4.5  #: adding a vector of products to sums that lie anywhere in a cache line
SCATTER_CHUNK_CYCLES = 200.0
SCATTER_TURN_CYCLES = 8.0  #: one pass over a chunk, for one kernel row
SCATTER_LINE_CYCLES = 30.0  #: each row of the input
SCATTER_ROW_CYCLES = 4.0  #: more for each kernel row
SCATTER_OUTPUT_CYCLES = 1.0  #: starting one sum
SCATTER_PACK_FACTOR = 2.0
NO_WORKSPACE_TAP_CYCLES = 200.0  #: finding the inputs that one tap meets along one run
NO_WORKSPACE_TERM_CYCLES = 1.0

# Depthwise convolution
SLIDE_LOAD_FACTOR = 1.5  #: a load of x over one of a weight
SLIDE_TAP_CYCLES = 5.5  #: the least for a tap that is in no chunk, in a tile of 8 outputs
SLIDE_CHANNEL_CYCLES = 10.0  #: each input channel of such a tile
SLIDE_VECTOR_CYCLES = 15.0  #: starting and storing its sums
SLIDE_TILE_CYCLES = 10.0  #: finding the tile, for all vectors
SLIDE_LINE_CYCLES = 40.0
ROLL_TAP_CYCLES = 0.58  #: one product of the rolling tile
ROLL_COLUMN_CYCLES = 2.0
ROLL_LINE_CYCLES = 10.0
DEPTHWISE_PART_CYCLES = 2.0  #: a pixel of which a box reads only some channels
DEPTHWISE_SPREAD_CYCLES = 1.0  #: a load or a store that spreads the input over the lanes
PLANE_SPLIT_BYTES = 64.0  #: an unaligned vector of this size costs two loads
PLANE_ROW_TILE_CYCLES = 30.0  #: a tile that lies along a row
PLANE_ROW_CYCLES = 30.0  #: a row of those
PLANE_COLUMN_TILE_CYCLES = 35.0  #: a tile that lies down the columns
PLANE_CYCLES = 40.0  #: a plane of those
PLANE_STAGE_CYCLES = 400.0  #: starting to stage some planes

# Winograd
WINOGRAD_POINT_CYCLES = 6.0  #: transforming one vector to or from one point
WINOGRAD_TILE_CYCLES = 25.0  #: finding a tile of input, and what of it is padding
WINOGRAD_PRODUCT_CYCLES = 110.0  #: setting up the product of one point
WINOGRAD_FETCH_CYCLES = 1.0  #: a box's first use of one vector of weights
WINOGRAD_WEIGHT_CYCLES = 5.0  #: more, if the box transforms it
WINOGRAD_GROUP_CYCLES = 1200.0  #: each group of a box
WINOGRAD_RESIDENT_FACTOR = 0.6  #: the share of the weights that counts against L3
WINOGRAD_EXPOSED_FACTOR = 0.3  #: the share of the lesser of arithmetic and fetching that is not hidden
WINOGRAD_STRIDED_FACTOR = 1.2  #: tiles over stride phases fall this much further short of their counts
WINOGRAD_BAND_CYCLES = 2000.0  #: each band of a weight gradient
WINOGRAD_DELIVER_CYCLES = 1.5  #: bringing one of its sums from the points
WINOGRAD_CHECK_CYCLES = 4.0  #: checking one of its taps
WINOGRAD_GRADIENT_FACTOR = 1.25  #: its terms, which all come from L2

# The FFT
# These leave a margin, so that the FFT still wins where regions of zeros put outputs in doubt.
FFT_CALL_CYCLES = 100_000.0  #: in the interpreter
FFT_ITEM_CYCLES = 350_000.0  #: there, for each item
FFT_FILTERS_CYCLES = 175_000.0  #: and for each batch of kernels that is transformed
FFT_AXIS_CYCLES = 12.75  #: a cell, along one axis of a transform
FFT_DOUBLING_FACTOR = 0.1  #: the share more for each doubling of a length beyond 1024
FFT_SPILL_FACTOR = 1.8  #: lines that do not fit L2 side by side
FFT_LONE_LINE_FACTOR = 1.7  #: a line that is transformed by itself
FFT_STAGE_CYCLES = 3.0  #: bringing a cell to a block
FFT_STORE_CYCLES = 4.0  #: checking a cell of the result, and taking it away
FFT_INTERLEAVED_FACTOR = 2.0  #: either, in a channels-last array
FFT_DOUBT_CYCLES = 14.0  #: a cell of a float64 result, whose tolerance leaves a few sums in doubt
FFT_PRODUCT_CYCLES = 3.2  #: one vector of a product of spectra
FFT_L2_BYTES_PER_CYCLE = 24.0  #: of the kernels' spectra
FFT_FAR_BYTES_PER_CYCLE = 2.3  #: of those that do not fit L2
FFT_LARGE_ITEM_FACTOR = 1.15  #: an item whose buffers are far larger than L2

# Weight gradients
PARTIAL_CYCLES = 0.4  #: zeroing, storing and adding up one element of one partial
GRAD_DELIVER_CYCLES = 0.6  #: bringing one sum to dw
GRAD_BAND_CYCLES = 900.0  #: starting to stage a band
GRAD_TABLE_CYCLES = 2.0  #: finding one row of the product
GRAD_PASS_CYCLES = 100.0  #: starting a pass over the sums
GRAD_SUM_FACTOR = 1.5  #: its sums are loaded as well as stored
GRAD_INPUT_LOAD_FACTOR = 1.3  #: a load with lanes along input channels, over an aligned one
GRAD_INPUT_LANES_FACTOR = 1.15  #: the margin by which such lanes must win
GRAD_ROLL_TERM_CYCLES, GRAD_ROLL_PIXEL_CYCLES = 0.5, 2.5  #: a product of the rolling tile, and a pixel of it
GRAD_ROLL_LINE_CYCLES, GRAD_ROLL_TILE_CYCLES = 25.0, 60.0  #: starting a line of it, and the tile
GRAD_ROLL_SUM_CYCLES = 3.0  #: adding one of its sums to the partial
GRAD_ROLL_BAND_CYCLES, GRAD_ROLL_STAGE_CYCLES = 300.0, 600.0  #: starting a band, and staging it
GRAD_PLANE_CHAIN_CYCLES = 2.0  #: with lanes along the width: the least for one vector of a tile
GRAD_PLANE_LOADS_PER_CYCLE = 1.7
GRAD_PLANE_SPLIT_BYTES = 32.0  #: an unaligned vector of this size costs two loads
GRAD_PLANE_TILE_CYCLES, GRAD_PLANE_CYCLES = 150.0, 60.0  #: summing the lanes of a tile, and a bias
GRAD_PLANE_STAGE_FACTOR = 1.5
GRAD_PHASE_CYCLES = 0.1  #: more for an element that is sorted into its stride phase
GRAD_SCALAR_CYCLES = 4.0  #: one product of the solver without workspace

# Dot products of 8- and 16-bit terms
DELIVERY_CYCLES = 3.5  #: scaling, rounding and storing one vector of sums
WORD_PART_CYCLES = 250.0  #: finding a part, and setting its product and its delivery up
WORD_STAGING_START_CYCLES = 600.0  #: of one box
WORD_RUN_DIVISOR = 20.0  #: so many vectors of sums share the start of one run of terms
WORD_STREAM_FACTOR = 0.6  #: of the time to read the weights, what the products do not hide
MERGED_PIXELS_FACTOR = 1.1  #: on a row of the product that holds several pixels
BYTE_VECTOR_COPY_CYCLES = 2.0  #: one vector of bytes
BYTE_TRANSPOSE_CYCLES = 0.3  #: one byte
BYTE_SCALAR_COPY_CYCLES = 1.2  #: one byte
TO_BFLOAT16_CYCLES = 0.3  #: one staged element
ROUNDING_CYCLES = 2.0  #: scaling, rounding and storing one vector of sums that are still in registers
INTEGER_TILE_CYCLES = 15.0  #: starting one tile
INTEGER_WINOGRAD_WEIGHT_CYCLES = 1.5  #: bringing one vector of weights to one point
INTEGER_WINOGRAD_POINT_CYCLES = 2.5  #: bringing one vector of a tile to or from one point
FOLD_PUSH_CYCLES = 1.7  #: shifting a term into a vector of words
FOLD_ANEW_FACTOR = 0.75  #: of a word's terms, those that are pushed if it cannot roll on
FOLD_SPREAD_CYCLES = 1.5  #: giving a vector of outputs its inputs' words
FOLD_SPREAD_START_CYCLES = 20.0  #: of each such vector in a row
FOLD_ALIGNED_PRODUCT_CYCLES = 0.65  #: a dot product whose words fill whole vectors
FOLD_PIXEL_RUN_CYCLES = 3.0  #: staging or storing a pixel apart from its neighbours
FOLD_BAND_CYCLES = 1200.0  #: starting a band of rows

# Recurrent layers

#: Bytes per cycle that one core reads from its L2 cache, and from anywhere beyond it.
RNN_L2_RATE, RNN_FAR_RATE = 32, 5
#: Until a multiply-add can use the result of the last.
RNN_FMA_LATENCY = 4
#: To start and store a tile, beyond one for each of its sums.
RNN_TILE = 30
#: The share of a tile's other limits that its tightest does not hide.
RNN_TILE_EXPOSED = 0.1
#: The factor on a tile that is too wide or too narrow for the lean kernel.
RNN_GENERAL_TILE = 1.1
#: The factor on a panel whose width is no power of two, which threads split less evenly.
RNN_ODD_PANEL = 1.03
#: To set up one stage of one step.
RNN_STAGE = 200
#: For one vector of one gate.
RNN_GATE = 20
#: For the threads of a stream to synchronise after a stage, and more for each of them.
RNN_SYNC, RNN_SYNC_THREAD = 1000, 40
#: The factor for waiting on the slowest of them.
RNN_LOCKSTEP = 1.06
#: The least work of a piece that a quicker thread can take over.
RNN_PIECE = 15_000
#: The share of fetching or of multiplying, whichever is shorter, that the other does not hide.
RNN_EXPOSED = 0.25

# Matrix products and reductions
MATMUL_PRODUCT_CYCLES = 0.55  #: one vector of multiply-adds
MATMUL_READ_CYCLES = 3.0  #: one vector of a packed b
MATMUL_STAGE_CYCLES = 5.0  #: one of a b that is copied first
MATMUL_START_CYCLES = 400.0  #: each matrix of a batch
REDUCE_OPERATION_CYCLES = 2.0  #: one of those that a problem counts, on a vector
REDUCE_ROW_CYCLES = 15.0  #: joining the lanes of a line
REDUCE_COLUMN_CYCLES = 2.0  #: finishing a line that has one lane

# Pools and chains
POOL_ADD_CYCLES = 1.0  #: joining a vector to a sum
POOL_MAX_CYCLES = 1.5  #: joining it to a maximum
POOL_WINNER_CYCLES = 5.0  #: joining it to a maximum and its winner
POOL_LATENCY_CYCLES = 3.0  #: until the next join can start
POOL_READ_CYCLES = 0.1  #: reading an element where it lies
POOL_RUN_CYCLES = 100.0  #: staging a run, besides its cells
POOL_PIECE_CYCLES = 50.0  #: finishing a piece, for each channel
POOL_PIXEL_CYCLES = 12.0  #: starting up to four vectors of an output's channels
POOL_PIXEL_ROW_CYCLES = 5.0  #: starting a row of their window
POOL_PLANE_CYCLES = 30.0  #: starting a plane, with lanes along the width
POOL_LINE_CYCLES = 20.0  #: starting a line
POOL_VECTOR_CYCLES = 4.0  #: starting a vector of a line
POOL_STEP_CYCLES = 6.0  #: starting a single output
POOL_LOAD_CYCLES = 0.5  #: loading a vector of a line
POOL_SHARE_CYCLES = 8.0  #: a window's share of a cell's gradient
POOL_SHARE_VECTOR_CYCLES = 3.0  #: each vector of that share
POOL_GRADIENT_VECTOR_CYCLES = 8.0  #: clearing and storing a vector of dx
POOL_GRADIENT_WINDOW_CYCLES = 30.0  #: visiting a dilated window
BAND_STEP_CYCLES = 5000.0  #: starting a layer of a chain, or a fused run
MAPPING_BYTE_CYCLES = 0.3  #: mapping memory again that went back to the system
CROSSING_BYTE_CYCLES = 0.4  #: fetching what another core wrote, and that core taking it back
BAND_L2_FACTOR = 0.75  #: the share of L2 that a working set can fill before it misses
