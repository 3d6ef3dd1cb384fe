from dataclasses import replace

import pytest

from hotstage.errors import SetupError
from hotstage.launch.machine import Machine, usable_cores, usable_memory
from hotstage.launch.options import Options
from hotstage.launch.sizing import GB, size_pools
from hotstage.policy.types import Model, Policy, Workers

LAPTOP = Machine(cores=8, memory_bytes=16 * GB)
LLAMA_8B = {
    "layers": 32,
    "hidden": 4096,
    "intermediate": 14336,
    "heads": 32,
    "kv_heads": 8,
    "head_dim": 128,
    "vocabulary": 128_256,
    "max_positions": 131_072,
}


@pytest.fixture
def large(tiny):
    return replace(tiny, architecture=replace(tiny.architecture, **LLAMA_8B))


@pytest.mark.parametrize(
    ("cores", "prefill", "decode", "threads"),
    [(2, 1, 1, [1, 1]), (9, 1, 1, [5, 4]), (8, 2, 1, [3, 2]), (9, 3, 1, [2, 3]), (2, 2, 2, [1, 1])],
)
def test_workers_share_the_cores(tiny, cores, prefill, decode, threads):
    options = Options(prefill=prefill, decode=decode)
    pools = size_pools(tiny, Policy(), options, replace(LAPTOP, cores=cores))
    assert [pool.engine.threads for pool in pools.values()] == threads


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "150000 100000"}, True),
        ({"cpu.max": "20000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
    ],
)
def test_a_containers_cpu_limit_is_respected(tmp_path, monkeypatch, files, limited):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_cores(tmp_path) == (1 if limited else 64)


def test_a_containers_memory_limit_is_respected(tmp_path):
    (tmp_path / "memory.max").write_text("123456\n")
    assert usable_memory(tmp_path) == 123456


@pytest.mark.parametrize(("gpus", "workers", "share"), [(2, 2, 1.0), (1, 2, 0.5), (2, 5, 0.33)])
def test_workers_ask_for_gpus_where_there_are_any(large, gpus, workers, share):
    machine = replace(LAPTOP, gpu_memory_bytes=(80 * GB,) * gpus)
    for pool in size_pools(large, Policy(), Options(decode=workers - 1), machine).values():
        assert (pool.gpus_each, pool.engine.device, pool.engine.backend) == (
            share,
            "cuda",
            "reference",
        )
        kv_bytes = pool.engine.kv_blocks * 16 * 131_072
        assert 0.7 < (16 * GB + kv_bytes) / (80 * GB * share) < 0.9


def test_device_cpu_leaves_the_gpus_alone(tiny):
    machine = replace(LAPTOP, gpu_memory_bytes=(80 * GB,))
    pool = size_pools(tiny, Policy(), Options(device="cpu"), machine)["decode"]
    assert (pool.gpus_each, pool.engine.backend) == (0, "cpu")


def test_the_context_shrinks_to_the_kv_that_fits(large):
    pool = size_pools(large, Policy(), Options(), replace(LAPTOP, memory_bytes=40 * GB))["decode"]
    assert 8192 < pool.engine.max_context == pool.engine.kv_blocks * 16 < 16_384


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (Policy(), Options(), "needs 16.1 GB for weights .* run one worker"),
        (Policy(), Options(dtype="float32"), "use --dtype bfloat16"),
        (Policy(model=Model(max_context=10**6)), Options(), "only 131072 positions"),
        (
            Policy(model=Model(max_context=99), workers=Workers(kv_tokens=64)),
            Options(),
            "not fit in",
        ),
        (Policy(), Options(device="cuda"), "No CUDA GPU .* --device cpu"),
        (Policy(), Options(prefill=0, placement="split"), "leave --placement out"),
    ],
)
def test_what_cannot_work_is_refused_with_a_cure(large, policy, options, message):
    with pytest.raises(SetupError, match=message):
        size_pools(large, policy, options, LAPTOP)


def test_a_pool_that_is_too_large_is_told_what_would_fit(tiny):
    with pytest.raises(SetupError, match=r"To go on, lower workers\.kv_tokens to \d+"):
        size_pools(tiny, Policy(workers=Workers(kv_tokens=10**9)), Options(), LAPTOP)
