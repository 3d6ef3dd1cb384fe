"""The stand-in for torch.cuda punishes what a card would, and nothing that a card allows."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.support.cuda import Card, Host, installed
from tests.support.cuda.host import MIB

pytest.importorskip("triton")
from hotstage.engine.backends.cuda.kernels import rowwise
from tests.support.cuda.streams import CudaError


@pytest.fixture
def host(tmp_path):
    """With seed 0, no work runs until it is waited for."""
    return Host(tmp_path, cards=(Card(memory_bytes=64 * MIB, foreign_bytes=16 * MIB),), seed=0)


@pytest.fixture
def lazy(host):
    with installed(host) as current_device:
        yield current_device()


def ones(size=4):
    return torch.ones(size, device="cuda")


def test_work_on_one_stream_gives_what_the_cpu_does(cuda):
    def compute(device):
        matrix = torch.arange(12.0, device=device).view(3, 4)
        matrix[1] += 1
        with torch.inference_mode():
            rows = matrix.T.reshape(6, 2)[[4, 0]].double()
        return torch.cat([rows, rows @ rows]).tolist(), float(matrix[matrix > 5].sum())

    assert compute("cuda") == compute("cpu")


def test_new_memory_holds_poison_and_the_host_cannot_reach_it(lazy):
    assert torch.empty(3, device="cuda").isnan().all()
    with pytest.raises(TypeError, match="cpu"):
        ones().numpy()
    with pytest.raises(RuntimeError, match="same device"):
        ones() + torch.ones(4)
    with pytest.raises(ValueError, match="cpu tensor"):
        rowwise.rms_norm(ones().view(1, 4), torch.ones(4), epsilon=0.1)


def test_whether_a_stream_without_a_wait_sees_anothers_work_depends_on_the_seed(tmp_path):
    def seen(seed, waits):
        with installed(Host(tmp_path, seed=seed)):
            numbers, other = ones(), torch.cuda.Stream()
            if waits:
                other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                return numbers.tolist() == [1] * 4

    assert {seen(seed, waits=False) for seed in range(12)} == {False, True}
    assert {seen(seed, waits=True) for seed in range(12)} == {True}


def test_pinned_memory_holds_poison_until_its_copy_has_run(lazy):
    result = ones().to("cpu", non_blocking=True)
    arrived = torch.cuda.Event()
    arrived.record()
    assert result.isnan().all()
    arrived.synchronize()
    assert result.tolist() == [1] * 4


def test_memory_that_another_stream_still_uses_must_not_be_freed(lazy):
    def use_elsewhere(is_recorded):
        numbers, other = ones(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            doubled = 2 * numbers
            if is_recorded:
                numbers.record_stream(other)
            del numbers
            return doubled.tolist()

    assert use_elsewhere(is_recorded=True) == [2] * 4
    with pytest.raises(CudaError, match="had been freed"):
        use_elsewhere(is_recorded=False)


def test_a_kernel_may_not_read_past_its_argument_and_the_fault_stays(lazy):
    rowwise.rms_norm(ones(8).view(1, 8), ones(4), epsilon=0.1)
    with pytest.raises(CudaError, match="illegal memory access"):
        torch.cuda.synchronize()
    with pytest.raises(CudaError):
        ones()


def test_a_graph_runs_only_when_replayed_and_spoils_the_others_of_its_pool(lazy):
    numbers, first, second = ones(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        doubled = 2 * numbers
    with torch.cuda.graph(second, first.pool()):
        tripled = 3 * numbers
    assert doubled.isnan().all()
    numbers.fill_(5)
    second.replay()
    assert tripled.tolist() == [15] * 4
    first.replay()
    assert doubled.tolist() == [10] * 4
    assert tripled.isnan().all()
    with pytest.raises(CudaError, match="being captured"), torch.cuda.graph(first):
        numbers.tolist()


def test_only_what_blocks_the_host_counts_as_a_wait(lazy):
    numbers = torch.ones(4).pin_memory().to("cuda", non_blocking=True) + 1
    assert lazy.scheduler.waits.total() == 0
    torch.tensor([1], device="cuda")
    numbers[[0, 1]]
    numbers.sum().item()
    assert lazy.scheduler.waits.total() == 3


def test_memory_runs_out_and_freed_memory_stays_cached(lazy):
    held = torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(9 * MIB, dtype=torch.uint8, device="cuda")
    del held
    assert torch.cuda.mem_get_info() == (8 * MIB, 64 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info() == (48 * MIB, 64 * MIB)


def test_a_block_keeps_the_whole_segment_that_it_was_cut_from(lazy):
    torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
    held = torch.empty(2 * MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(44 * MIB, dtype=torch.uint8, device="cuda")
    del held
    assert len(torch.empty(44 * MIB, dtype=torch.uint8, device="cuda")) == 44 * MIB


def export_memory(host):
    global kept
    stand_in = installed(host)
    stand_in.__enter__()
    kept = stand_in, torch.full((12 * MIB,), 7, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    return kept[1].untyped_storage()._share_cuda_()


def test_a_dead_processs_memory_is_held_until_its_last_mapping_ends(lazy, host):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as owner:
        handle = owner.submit(export_memory, host).result()
        storage = torch.UntypedStorage._new_shared_cuda(*handle)
    mapped = torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)
    assert mapped[:2].tolist() == [7, 7]
    assert torch.cuda.mem_get_info()[0] == 36 * MIB
    del mapped, storage
    assert torch.cuda.mem_get_info()[0] == 48 * MIB
