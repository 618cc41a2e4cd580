"""Blocks, threads and scratch of the recurrent layers' time loop. rnn/walk.pxd has its terms."""

from collections.abc import Iterator
from itertools import compress
from math import lcm
from typing import NamedTuple

from fastconv._core.machine import Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics import costs
from fastconv._heuristics.rnn.layout import StepProduct, layout_of, padded, row_step, stages_of
from fastconv._heuristics.rnn.products import SLICE_CYCLES, depth_block, product_cycles, ranked_panels
from fastconv._heuristics.threads import CACHE_LINE, Schedule, ceil_div, round_up, thread_balance

#: A thread's units are cut into pieces only if they have the work for several.
FEWEST_PIECES, MOST_PIECES = 4, 8
#: Bytes between the counters of rnn/phase_sync.pxd. Cache lines are fetched in pairs.
COUNTER_STEP = 2 * CACHE_LINE
#: Rows that keep the arithmetic busy while weights arrive from beyond L2.
STREAMING_ROWS = 96


class RnnConfig(NamedTuple):
    """The columns of a packed panel, and how many of its rows are multiplied at a time."""

    state_panel: int
    state_depth: int
    input_panel: int
    input_depth: int


class RnnBlocks(NamedTuple):
    """How the time loop is partitioned."""

    split: str  #: what the threads share out
    groups: int  #: of rows
    rows: int  #: in the largest group
    parts: int  #: of the units
    share: int  #: pieces of each part, which a quicker thread can take over one by one
    stream_batch: int  #: streams that run side by side
    units: int  #: that are multiplied before their cells are finished
    chunk: int  #: steps whose input products are one GEMM
    prefetch: bool  #: whether weights are fetched ahead, since they do not stay in L2
    slice_steps: int  #: in one task


class Scratch(NamedTuple):
    """The layout of a stream's state buffer, and of a thread's scratch. Offsets are in bytes."""

    counter_step: int
    ring_at: int
    merged_at: int
    buffer_bytes: int
    sums_step: int  #: in elements, like the next
    staged_step: int
    scores_at: int
    staged_at: int
    scales_at: list[int]  #: of the state and the input, if the weights are narrow
    terms_at: list[int]
    terms_step: list[int]
    thread_bytes: int


class TimeLoop:
    """The time loop of a problem on a machine. `fused`: each step makes its own input product."""

    def __init__(self, problem: RnnProblem, fused: bool, machine: Machine) -> None:
        net = problem.network
        self.problem, self.fused, self.machine = problem, fused, machine
        self.stages, self.layout = stages_of(problem), layout_of(problem)
        self.itemsize, self.lanes = problem.itemsize, machine.lanes(problem.itemsize)
        self.steps, self.batch = max(problem.steps, 1), max(problem.batch, 1)
        self.inputs = 0 if problem.backward else max(net.inputs, net.inputs_of(net.layers - 1))
        self.input_columns = sum(stage.columns(self.lanes) for stage in self.stages if stage.has_input)
        self.dot = machine.bfloat16_dot() if problem.bfloat16 else None
        if net.integers:
            self.dot = machine.integer_dot(net.integers == "centred", "amx")
        #: The weights in each element of a pack.
        self.terms = 1 if self.dot is None else 4 if self.dot.terms.endswith("8") else 2
        #: What is added to each quantized input to suit the dot product.
        self.shift = 128 if self.dot and self.dot.terms == "uint8" else 0
        self.state_weights = sum(s.columns(self.lanes) * s.depth for s in self.stages) // self.terms
        self.input_weights = self.inputs * self.input_columns // self.terms

    def configs(self) -> Iterator[RnnConfig]:
        """The default, and then others."""
        first, machine = self.stages[0], self.machine
        vectors = first.columns(self.lanes) // self.lanes
        rows = min(self.batch, STREAMING_ROWS)
        input_rows = rows if self.fused else min(self.batch * self.steps, STREAMING_ROWS)
        state_panels = ranked_panels(rows, vectors, first.depth, machine)
        input_panels = ranked_panels(input_rows, vectors, max(self.inputs, 1), machine)
        best = self._config(state_panels[0], input_panels[0])
        yield best
        others = [self._config(vectors, input_panels[0]) for vectors in state_panels[1:]]
        others += [self._config(state_panels[0], vectors) for vectors in input_panels[1:3]]
        others += [best._replace(state_depth=depth) for depth in (96, 256) if depth < best.state_depth]
        others += [best._replace(input_depth=depth) for depth in (96, 256) if depth < best.input_depth]
        yield from (config for config in dict.fromkeys(others) if config != best)

    def _config(self, state_vectors: int, input_vectors: int) -> RnnConfig:
        state_panel, input_panel = state_vectors * self.lanes, input_vectors * self.lanes
        depth = max(stage.depth for stage in self.stages)
        state_depth = depth_block(depth, state_panel, self.itemsize, self.machine)
        if self.problem.backward:
            return RnnConfig(state_panel, state_depth, 0, 0)
        input_depth = depth_block(self.inputs, input_panel, self.itemsize, self.machine)
        return RnnConfig(state_panel, state_depth, input_panel, input_depth)

    def schedule(self, config: RnnConfig) -> Schedule[RnnBlocks]:
        blocks = self.quickest(config)
        scratch = self.scratch(blocks)
        streams = blocks.groups * self.problem.network.directions
        balance = thread_balance(streams, blocks.stream_batch) * thread_balance(self.batch, blocks.groups)
        vectors = ceil_div(self.stages[0].width, self.lanes)
        balance *= thread_balance(vectors, blocks.parts)
        workers, shared = blocks.stream_batch * blocks.parts, blocks.stream_batch * scratch.buffer_bytes
        pieces = self.problem.network.directions * self.batch * vectors
        return Schedule(blocks, workers, scratch.thread_bytes, shared, balance, pieces)

    def quickest(self, config: RnnConfig) -> RnnBlocks:
        """Of the choices that come nearest to fitting the workspace limit; of equals, the first."""
        found = [self._within_limit(config, *choice) for choice in dict.fromkeys(self._choices())]
        limit = self.machine.workspace_limit
        return min(found, key=lambda own: (max(limit, self._workspace(own)), self.cycles(config, own)))

    def _choices(self) -> Iterator[tuple[int, int, int]]:
        """Groups, parts and stream batch: for any parts, the fewest groups, and enough to keep all busy."""
        threads, directions = self.machine.threads, self.problem.network.directions
        most_parts = min(threads, ceil_div(self.problem.network.hidden, self.lanes))
        fewest = ceil_div(self.batch, self._most_rows())
        for parts in sorted({min(most_parts, threads // n) for n in range(1, threads + 1)}):
            streams = threads // parts
            side_by_side = ceil_div(streams, directions)
            counts = {fewest, round_up(fewest, side_by_side), round_up(fewest, streams)}
            counts |= {max(fewest, side_by_side >> shift) for shift in range(1, side_by_side.bit_length())}
            for groups in sorted({min(count, self.batch) for count in counts}):
                yield groups, parts, min(streams, groups * directions)
        yield fewest, 1, 1

    def _most_rows(self) -> int:
        """Rows whose records stay in L2 beside the weights."""
        record = 2 * self.layout.ring_record + self.inputs + self.problem.backward * self.stages[0].depth
        return max(STREAMING_ROWS, self.machine.l2 // 4 // (record * self.itemsize))

    def _within_limit(self, config: RnnConfig, groups: int, parts: int, streams: int) -> RnnBlocks:
        """Shrink the chunk, and then the groups, until the workspace fits."""
        blocks = self.blocks(config, groups, parts, streams)
        limit = self.machine.workspace_limit
        while self._workspace(blocks) > limit:
            if blocks.chunk > 1:
                blocks = blocks._replace(chunk=blocks.chunk // 2)
            elif blocks.rows > 1:
                blocks = self.blocks(config, min(self.batch, 2 * blocks.groups), parts, streams)
            elif blocks.units > self.lanes:
                blocks = blocks._replace(units=self.lanes)
            else:
                break
        return blocks

    def blocks(self, config: RnnConfig, groups: int, parts: int, streams: int) -> RnnBlocks:
        rows, directions = ceil_div(self.batch, groups), self.problem.network.directions
        shared = min(streams, directions) > 1, streams > directions, parts > 1
        split = "+".join(compress(("directions", "rows", "units"), shared)) or "nothing"
        units, chunk = self._units(config, rows), self._chunk(rows, parts)
        weights = (self.state_weights + self.input_weights) / parts
        prefetch = self._missed(weights + 4 * rows * (self.inputs + self.layout.record)) > 0
        cycles, share = self._step_cycles(config, rows, parts, chunk), 1
        if parts > 1:
            panels = min([stage.width // self._panel_units(stage, config) for stage in self.stages])
            share = min(MOST_PIECES, panels // parts, int(cycles) // len(self.stages) // costs.RNN_PIECE)
            share = share if share >= FEWEST_PIECES else 1
        slice_steps = max(1, int(SLICE_CYCLES // cycles))
        chunk = min(chunk, slice_steps)
        slice_steps -= slice_steps % chunk
        return RnnBlocks(split, groups, rows, parts, share, streams, units, chunk, prefetch, slice_steps)

    def _panel_units(self, stage: StepProduct, config: RnnConfig) -> int:
        """The fewest units whose columns are whole panels."""
        return lcm(config.state_panel, stage.gates * self.lanes) // stage.gates

    def grain_of(self, stage: StepProduct, config: RnnConfig, blocks: RnnBlocks) -> int:
        """The units at whose multiples a stage is cut into pieces."""
        return self._panel_units(stage, config) if blocks.share > 1 else self.lanes

    def block_of(self, stage: StepProduct, config: RnnConfig, blocks: RnnBlocks) -> int:
        """The units of any stage whose sums fit where those of the first do."""
        most, unit = blocks.units * self.stages[0].gates // stage.gates, self._panel_units(stage, config)
        return most if most < unit or most >= stage.width else most // unit * unit

    def _units(self, config: RnnConfig, rows: int) -> int:
        """Whole panels whose sums stay in L1; if the depth is cut, enough to repay each block of it."""
        first = self.stages[0]
        unit = self._panel_units(first, config)
        room = self.machine.l1 // 4 if first.depth <= config.state_depth else self.machine.l2 // 8
        most = room // (rows * first.gates * self.itemsize)
        return min(max(unit, most // unit * unit), round_up(max(s.width for s in self.stages), self.lanes))

    def _chunk(self, rows: int, parts: int) -> int:
        """Few steps if the weights stay in L2 anyway; otherwise enough to repay fetching them."""
        if self.fused or self.problem.backward:
            return 1
        weights = (self.state_weights + self.input_weights) * self.itemsize // parts
        token = (self.inputs + self.input_columns // parts) * self.itemsize
        if weights + 48 * token <= self.machine.l2 * 3 // 4:
            tokens = 48
        elif self.state_weights * self.itemsize // parts <= self.machine.l2:
            tokens = STREAMING_ROWS
        else:
            tokens = min(384, max(STREAMING_ROWS, self.machine.l2 // 2 // (self.inputs * self.itemsize)))
        return min(self.steps, ceil_div(tokens, rows))

    def scratch(self, blocks: RnnBlocks) -> Scratch:
        rows, tokens, size = blocks.rows, blocks.chunk * blocks.rows, self.itemsize
        ring_at = blocks.parts * blocks.share * 2 * COUNTER_STEP
        merged_at = ring_at + 2 * rows * self.layout.ring_record * size
        merged_end = merged_at + (0 if self.fused else tokens * self.input_columns * size)
        buffer = COUNTER_STEP, ring_at, merged_at, round_up(merged_end, COUNTER_STEP)
        sums_step = row_step(blocks.units * self.stages[0].gates)
        staged_step = row_step(self.inputs) if self.inputs else 0
        scores_at = (1 + self.fused) * rows * sums_step * size
        staged_at = scores_at + padded(rows) * size
        end, scales_at, terms_at, steps = staged_at + tokens * staged_step * size, [], [], []
        for count, depth in (rows, max(stage.depth for stage in self.stages)), (tokens, self.inputs):
            scales_at.append(end)
            terms_at.append(end + padded(count) * size)
            steps.append((ceil_div(depth, CACHE_LINE) * 4 // self.terms | 1) * CACHE_LINE)
            end = terms_at[-1] + count * steps[-1] if self.dot else end
        return Scratch(*buffer, sums_step, staged_step, scores_at, staged_at, scales_at, terms_at, steps, end)

    def _workspace(self, blocks: RnnBlocks) -> int:
        scratch = self.scratch(blocks)
        return blocks.stream_batch * (scratch.buffer_bytes + blocks.parts * scratch.thread_bytes)

    def cycles(self, config: RnnConfig, blocks: RnnBlocks) -> float:
        """Estimated cycles from the start of the first layer to the end of the last."""
        net = self.problem.network
        batches = ceil_div(blocks.groups * net.directions, blocks.stream_batch)
        is_team = blocks.stream_batch * blocks.parts > 1
        waking = costs.TEAM_CYCLES * (2 + self.machine.threads / 16) if is_team else 0
        step = self._step_cycles(config, blocks.rows, blocks.parts, blocks.chunk)
        return net.layers * batches * (self.steps * step + waking)

    def _step_cycles(self, config: RnnConfig, rows: int, parts: int, chunk: int) -> float:
        rows = ceil_div(rows * 2, 3) if self.problem.ragged else rows
        cycles = sum(self._stage_cycles(stage, config, rows, parts, chunk) for stage in self.stages)
        of_state = self._missed(self.state_weights / parts)
        of_inputs = self._missed((self.state_weights + self.input_weights) / parts) - of_state
        fetching = (of_state + of_inputs / chunk) / costs.RNN_FAR_RATE
        return max(cycles, fetching) + costs.RNN_EXPOSED * min(cycles, fetching)

    def _missed(self, elements: float) -> float:
        """Bytes that come from beyond L2 in each walk over so many elements."""
        return max(0, elements * self.itemsize - self.machine.l2 * 3 // 4)

    def _stage_cycles(
        self, stage: StepProduct, config: RnnConfig, rows: int, parts: int, chunk: int
    ) -> float:
        lanes, machine = self.lanes, self.machine
        vectors = stage.gates * ceil_div(ceil_div(stage.width, lanes), parts)
        cycles = costs.RNN_STAGE + costs.RNN_GATE * rows * vectors
        depth, inputs = stage.depth // self.terms, self.inputs // self.terms
        product = product_cycles(rows, vectors, depth, config.state_panel // lanes, machine)
        if stage.has_input:
            merged = product_cycles(rows * chunk, vectors, inputs, config.input_panel // lanes, machine)
            product += (merged + costs.RNN_STAGE) / chunk
            if not self.fused and chunk <= 1:
                product += rows * vectors * machine.vector_bytes / costs.RNN_L2_RATE
        if parts > 1:
            exchanged = rows * stage.depth * self.itemsize * (parts - 1) / parts
            product += costs.RNN_SYNC + costs.RNN_SYNC_THREAD * parts + exchanged / costs.RNN_FAR_RATE
            product *= costs.RNN_LOCKSTEP
        return cycles + product
