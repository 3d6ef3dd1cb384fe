"""The one compiled call that runs a step, on every thread at once.

Each instruction is cut into tasks, which threads claim from a counter. A thread moves on when
all the tasks are done, not when all the threads arrive: so one that the system has descheduled
holds nobody up unless it is in the middle of a task, and one that starts late catches up.
"""

import numpy as np
from numpy.typing import NDArray

from hotstage.engine.cpu import rowwise
from hotstage.engine.cpu.atomics import increment, observe, yield_core
from hotstage.engine.cpu.attention import attend
from hotstage.engine.cpu.matmul import project
from hotstage.engine.cpu.target import PANEL, entry_point, inline
from hotstage.engine.cpu.workspace import Instruction, Kind, Scratch, Workspace

TASKS_PER_THREAD = 6
SPINS_BEFORE_YIELDING = 2000
COUNTERS_PER_INSTRUCTION = 16  # Claimed tasks and finished ones, a cache line each.


@entry_point
def run(
    program: NDArray[np.void],
    work: Workspace,
    threads: int,
    counters: NDArray[np.int64],
    scratch: Scratch,
) -> None:
    """`counters` is shared by the threads and starts as zeros."""
    for index in range(len(program)):
        op = program[index]
        rows = len(work.sampled_rows) if op.sampled_only else len(work.positions)
        units = _count_units(work, op, rows)
        # Attention's units grow with the context, so they are claimed one at a time.
        tasks = units if op.kind == Kind.ATTEND else min(units, threads * TASKS_PER_THREAD)
        claimed = index * COUNTERS_PER_INSTRUCTION
        finished = claimed + COUNTERS_PER_INSTRUCTION // 2

        while True:
            task = increment(counters, claimed)
            if task >= tasks:
                break
            first, end = units * task // tasks, units * (task + 1) // tasks
            _run_units(work, op, rows, first, end, scratch)
            increment(counters, finished)

        spins = 0
        while observe(counters, finished) < tasks:
            spins += 1
            if spins > SPINS_BEFORE_YIELDING:
                yield_core()


@inline
def _count_units(work: Workspace, op: Instruction, rows: int) -> int:
    """How many independent pieces of work an instruction has."""
    if rows == 0:
        return 0
    if op.kind in (Kind.PROJECT, Kind.PROJECT_BACK):
        return int(op.columns // PANEL)
    if op.kind == Kind.ATTEND:
        return work.sizes.kv_heads * (len(work.query_tiles) - 1)
    if op.kind == Kind.KEEP_SAMPLED:
        return 1
    return rows


@inline
def _run_units(
    work: Workspace, op: Instruction, rows: int, first: int, end: int, scratch: Scratch
) -> None:
    if op.kind in (Kind.PROJECT, Kind.PROJECT_BACK):
        project(work, op, rows, first, end)
        return
    for unit in range(first, end):
        if op.kind == Kind.ATTEND:
            attend(work, op.at, unit, scratch)
        elif op.kind == Kind.NORM:
            rowwise.norm(work, op, unit)
        elif op.kind == Kind.STORE_KV:
            rowwise.store_kv(work, op, unit)
        elif op.kind == Kind.GATE:
            rowwise.gate(work, op, unit)
        elif op.kind == Kind.EMBED:
            rowwise.embed(work, op, unit)
        else:
            rowwise.keep_sampled(work)
