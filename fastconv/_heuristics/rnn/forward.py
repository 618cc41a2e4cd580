"""Blocks, threads and scratch of the recurrent layers' time loop. rnn/walk.pxd has its terms."""

from collections.abc import Iterator
from functools import cache
from itertools import compress
from math import inf, lcm
from typing import NamedTuple

from fastconv._core.machine import NO_LIMIT, Machine
from fastconv._core.rnn import RnnProblem
from fastconv._heuristics.rnn.layout import Stage, layout_of, padded, row_step, stages_of
from fastconv._heuristics.rnn.products import (
    FAR_RATE,
    L2_RATE,
    depth_block,
    product_cycles,
    ranked_panels,
)
from fastconv._heuristics.threads import (
    BURST_CYCLES,
    CACHE_LINE,
    TEAM_CYCLES,
    Schedule,
    ceil_div,
    round_up,
    thread_balance,
)

#: Cycles to set up one stage of one step.
STAGE_CYCLES = 200
#: Cycles for a crew to meet after a stage, and more for each member.
MEETING_CYCLES, MEMBER_CYCLES = 1000, 40
#: A crew waits for its slowest member after each stage.
LOCKSTEP = 1.06
#: Cycles for one vector of one gate.
GATE_CYCLES = 20
#: A part is cut into pieces if it has work for several, each of so many cycles.
FEWEST_PIECES, MOST_PIECES, PIECE_CYCLES = 4, 8, 15_000
#: The size of a `Post` in runtime/phase_sync.pxd.
POST_BYTES = 256
#: The share of fetching or of multiplying, whichever is shorter, that the other does not hide.
EXPOSED = 0.25
#: Rows that keep the arithmetic busy while weights arrive from beyond L2.
STREAMING_ROWS = 96


class RnnConfig(NamedTuple):
    """The columns of a packed panel, and how many of its rows are multiplied at a time."""

    state_panel: int
    state_depth: int
    input_panel: int
    input_depth: int


class RnnBlocks(NamedTuple):
    """How the time loop is dealt out."""

    split: str  #: what the threads share out
    groups: int  #: of rows
    rows: int  #: in the largest group
    parts: int  #: of the units
    share: int  #: pieces of each part, which a quicker thread can take over one by one
    wave: int  #: streams that run side by side
    units: int  #: that are multiplied before their cells are finished
    chunk: int  #: steps whose input products are one GEMM
    prefetch: bool  #: whether weights are fetched ahead, since they do not stay in L2
    slice_steps: int  #: between two looks for Ctrl-C


class Scratch(NamedTuple):
    """The sizes, in elements unless named otherwise, of what a stream and a thread work in."""

    staged_step: int
    sums_step: int
    merged_at: int
    bay_bytes: int
    thread_bytes: int
    operands_at: tuple[int, int]  #: in bytes: the quantized state and input, if the weights are integers


@cache
def _split_name(*shared: bool) -> str:
    return "+".join(compress(("directions", "rows", "units"), shared)) or "nothing"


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
        self.dot = machine.integer_dot(net.integers == "centred") if net.integers else None
        #: The weights in each element of a pack.
        self.terms = 1 if self.dot is None else 4 if self.dot.terms.endswith("8") else 2
        self.state_weights = (
            sum(stage.columns(self.lanes) * stage.depth for stage in self.stages) // self.terms
        )
        self.input_weights = self.inputs * self.input_columns // self.terms
        self._steps: dict[tuple[RnnConfig, int, int, int], float] = {}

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

    def schedule(self, config: RnnConfig) -> Schedule:
        blocks = self.quickest(config)
        scratch = self.scratch(blocks)
        streams = blocks.groups * self.problem.network.directions
        balance = thread_balance(streams, blocks.wave) * thread_balance(self.batch, blocks.groups)
        vectors = ceil_div(self.stages[0].width, self.lanes)
        balance *= thread_balance(vectors, blocks.parts)
        workers, shared = blocks.wave * blocks.parts, blocks.wave * scratch.bay_bytes
        pieces = self.problem.network.directions * self.batch * vectors
        return Schedule(workers, scratch.thread_bytes, shared, 1, balance, blocks, pieces)

    def quickest(self, config: RnnConfig) -> RnnBlocks:
        """Of the choices that come nearest to fitting the workspace limit; of equals, the first."""
        choices, limit = list(dict.fromkeys(self._choices())), self.machine.workspace_limit
        if len(choices) == 1:
            return self._within_limit(config, *choices[0])
        best, found = (inf, inf, 0), {}
        for least, i in sorted([(self._least_cycles(*choice), i) for i, choice in enumerate(choices)]):
            if limit == NO_LIMIT and least > best[1]:
                break
            found[i] = blocks = self._within_limit(config, *choices[i])
            excess = 0 if limit == NO_LIMIT else max(0, self._workspace(blocks) - limit)
            best = min(best, (excess, self.cycles(config, blocks), i))
        return found[best[2]]

    def _least_cycles(self, groups: int, parts: int, wave: int) -> float:
        """A lower bound on `cycles`: the products at their peak or at L2's rate, and the meetings."""
        net, rows = self.problem.network, -(-self.batch // groups) * (2 / 3 if self.problem.ragged else 1)
        state, inputs = self.state_weights / parts, self.input_weights / parts
        step = max(state * rows / self.lanes / 2, state * self.itemsize / L2_RATE)
        step += inputs * rows / self.lanes / 2 + (parts > 1) * (MEETING_CYCLES + MEMBER_CYCLES * parts)
        return net.layers * -(-groups * net.directions // wave) * self.steps * step * (self.terms == 1)

    def _choices(self) -> Iterator[tuple[int, int, int]]:
        """Groups, parts and wave: for each size of crew, the fewest groups, and as many as keep all busy."""
        threads, directions = self.machine.threads, self.problem.network.directions
        most_parts = min(threads, ceil_div(self.problem.network.hidden, self.lanes))
        fewest = ceil_div(self.batch, self._most_rows())
        for parts in (
            sorted({min(most_parts, threads // n) for n in range(1, threads + 1)}) if threads > 1 else ()
        ):
            crews = threads // parts
            side_by_side = ceil_div(crews, directions)
            counts = {fewest, round_up(fewest, side_by_side), round_up(fewest, crews)}
            counts |= {max(fewest, side_by_side >> shift) for shift in range(1, side_by_side.bit_length())}
            for groups in sorted({min(count, self.batch) for count in counts}):
                yield groups, parts, min(crews, groups * directions)
        yield fewest, 1, 1

    def _most_rows(self) -> int:
        """Rows whose records stay in L2 beside the weights."""
        record = 2 * self.layout.ring_record + self.inputs + self.problem.backward * self.stages[0].depth
        return max(STREAMING_ROWS, self.machine.l2 // 4 // (record * self.itemsize))

    def _within_limit(self, config: RnnConfig, groups: int, parts: int, wave: int) -> RnnBlocks:
        """Shrink the chunk, and then the groups, until the workspace fits."""
        blocks = self.blocks(config, groups, parts, wave)
        limit = self.machine.workspace_limit
        while limit != NO_LIMIT and self._workspace(blocks) > limit:
            if blocks.chunk > 1:
                blocks = blocks._replace(chunk=blocks.chunk // 2)
            elif blocks.rows > 1:
                blocks = self.blocks(config, min(self.batch, 2 * blocks.groups), parts, wave)
            elif blocks.units > self.lanes:
                blocks = blocks._replace(units=self.lanes)
            else:
                break
        return blocks

    def blocks(self, config: RnnConfig, groups: int, parts: int, wave: int) -> RnnBlocks:
        rows, directions = ceil_div(self.batch, groups), self.problem.network.directions
        split = _split_name(min(wave, directions) > 1, wave > directions, parts > 1)
        units, chunk = self._units(config, rows), self._chunk(rows, parts)
        weights = (self.state_weights + self.input_weights) / parts
        prefetch = self._missed(weights + 4 * rows * (self.inputs + self.layout.record)) > 0
        cycles, share = self._step_cycles(config, rows, parts, chunk), 1
        if parts > 1:
            panels = min([stage.width // self._panel_units(stage, config) for stage in self.stages])
            share = min(MOST_PIECES, panels // parts, int(cycles) // len(self.stages) // PIECE_CYCLES)
            share = share if share >= FEWEST_PIECES else 1
        slice_steps = max(1, int(BURST_CYCLES // cycles))
        chunk = min(chunk, slice_steps)
        slice_steps -= slice_steps % chunk
        return RnnBlocks(split, groups, rows, parts, share, wave, units, chunk, prefetch, slice_steps)

    def _panel_units(self, stage: Stage, config: RnnConfig) -> int:
        """The fewest units whose columns are whole panels."""
        return lcm(config.state_panel, stage.gates * self.lanes) // stage.gates

    def grain_of(self, stage: Stage, config: RnnConfig, blocks: RnnBlocks) -> int:
        """The units at whose multiples a stage is cut into pieces."""
        return self._panel_units(stage, config) if blocks.share > 1 else self.lanes

    def block_of(self, stage: Stage, config: RnnConfig, blocks: RnnBlocks) -> int:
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
        tokens = blocks.chunk * blocks.rows
        staged_step = row_step(self.inputs) if self.inputs else 0
        sums_step = row_step(blocks.units * self.stages[0].gates)
        merged_at = 2 * blocks.rows * self.layout.ring_record
        merged = 0 if self.fused else tokens * self.input_columns
        bay = blocks.parts * blocks.share * POST_BYTES + round_up(
            (merged_at + merged) * self.itemsize, 2 * CACHE_LINE
        )
        own = (1 + self.fused) * blocks.rows * sums_step + padded(blocks.rows) + tokens * staged_step
        state_at = own * self.itemsize
        input_at = state_at + self.operand_bytes(blocks.rows, max(stage.depth for stage in self.stages))
        end = input_at + self.operand_bytes(tokens, self.inputs)
        return Scratch(staged_step, sums_step, merged_at, bay, end, (state_at, input_at))

    def operand_bytes(self, rows: int, depth: int) -> int:
        """Quantized rows and their scales, as int8/rnn.pyx lays them out."""
        lines = ceil_div(depth, CACHE_LINE) * 4 // self.terms | 1
        return 0 if self.dot is None else round_up(4 * rows, CACHE_LINE) + rows * lines * CACHE_LINE

    def _workspace(self, blocks: RnnBlocks) -> int:
        scratch = self.scratch(blocks)
        return blocks.wave * (scratch.bay_bytes + blocks.parts * scratch.thread_bytes)

    def cycles(self, config: RnnConfig, blocks: RnnBlocks) -> float:
        """Estimated cycles from the start of the first layer to the end of the last."""
        net = self.problem.network
        waves = ceil_div(blocks.groups * net.directions, blocks.wave)
        waking = TEAM_CYCLES * (2 + self.machine.threads / 16) if blocks.wave * blocks.parts > 1 else 0
        step = self._step_cycles(config, blocks.rows, blocks.parts, blocks.chunk)
        return net.layers * waves * (self.steps * step + waking)

    def _step_cycles(self, config: RnnConfig, rows: int, parts: int, chunk: int) -> float:
        key = config, rows, parts, chunk
        if key not in self._steps:
            rows = ceil_div(rows * 2, 3) if self.problem.ragged else rows
            cycles = sum([self._stage_cycles(stage, config, rows, parts, chunk) for stage in self.stages])
            state, inputs = self.state_weights / parts, self.input_weights / parts
            missed = self._missed(state + inputs)
            if chunk > 1 and missed:
                missed = self._missed(state) + (missed - self._missed(state)) / chunk
            fetching = missed / FAR_RATE
            self._steps[key] = max(cycles, fetching) + EXPOSED * min(cycles, fetching)
        return self._steps[key]

    def _missed(self, elements: float) -> float:
        """Bytes that come from beyond L2 in each walk over so many elements."""
        return max(0, elements * self.itemsize - self.machine.l2 * 3 // 4)

    def _stage_cycles(self, stage: Stage, config: RnnConfig, rows: int, parts: int, chunk: int) -> float:
        lanes, machine = self.lanes, self.machine
        vectors = stage.gates * ceil_div(ceil_div(stage.width, lanes), parts)
        cycles = STAGE_CYCLES + GATE_CYCLES * rows * vectors
        product = product_cycles(
            rows, vectors, stage.depth // self.terms, config.state_panel // lanes, machine
        )
        if stage.has_input:
            tokens, panel_vectors = rows * chunk, config.input_panel // lanes
            product += (
                product_cycles(tokens, vectors, self.inputs // self.terms, panel_vectors, machine) / chunk
            )
            product += STAGE_CYCLES / chunk
            product += 0 if self.fused or chunk > 1 else rows * vectors * machine.vector_bytes / L2_RATE
        if parts > 1:
            exchanged = rows * stage.depth * self.itemsize * (parts - 1) / parts
            product += MEETING_CYCLES + MEMBER_CYCLES * parts + exchanged / FAR_RATE
            product *= LOCKSTEP
        return cycles + product
