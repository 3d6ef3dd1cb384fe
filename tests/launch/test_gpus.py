"""Which GPUs `hotstage serve` takes, for how many workers, and why it may take none."""

import threading
from types import SimpleNamespace

import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hotstage.config.policy.startup import TensorParallel
from hotstage.errors import SetupError
from hotstage.launch import nvml
from hotstage.launch.options import Options
from hotstage.launch.roles import with_counts
from tests.support.cuda.host import uuid_of
from tests.support.machines import H100, LLAMA_8B, RTX_4090, T4, in_use, workers_of

BUSY = in_use(H100, 60)
TWO_RANKS = "workers: {tensor_parallel: 2}"


def failing_with(code):
    def fail(*arguments):
        raise pynvml.NVMLError(code)

    return fail


@pytest.mark.parametrize(
    ("gpus", "degrees", "flags", "counts"),
    [
        (1, (1, 1), {}, (0, 1)),
        (2, (1, 1), {}, (1, 1)),
        (8, (1, 1), {}, (3, 5)),
        (4, (4, 4), {}, (0, 1)),
        (8, (2, 4), {}, (2, 1)),
        (8, (1, 1), {"prefill": 0}, (0, 8)),
        (8, (1, 1), {"decode": 0}, (8, 0)),
        (8, (1, 1), {"decode": 6}, (2, 6)),
        (1, (1, 1), {"decode": 1}, (0, 1)),
        (8, (1, 1), {"max_decode": 6}, (2, 1)),
        (8, (1, 1), {"prefill": 1, "decode": 1}, (1, 1)),
        (1, (1, 1), {"placement": "split"}, (1, 1)),
    ],
)
def test_a_role_that_is_left_out_takes_the_gpus_that_are_left(gpus, degrees, flags, counts):
    degrees = TensorParallel(prefill=degrees[0], decode=degrees[1])
    options = with_counts(Options(**flags), degrees, gpus)
    assert (options.prefill, options.decode) == counts


@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8]), st.integers(0, 16))
def test_by_default_no_gpu_is_shared_and_no_further_worker_would_fit(prefill, decode, more):
    gpus = prefill + decode + more
    options = with_counts(Options(), TensorParallel(prefill=prefill, decode=decode), gpus)
    assert min(options.prefill, options.decode) >= 1
    assert 0 <= gpus - options.prefill * prefill - options.decode * decode < min(prefill, decode)


@pytest.mark.parametrize(
    ("visible", "taken"),
    [
        ("3,1", [1, 3]),
        (f"{uuid_of(3)}, {uuid_of(0)[:12]}", [0, 3]),
        ("1,2,3", [1, 3]),  # The busy one is passed over,
        ("2", [2]),  # unless there is no choice.
        ("0,-1,1", [0]),
        ("", []),
        ("-1", []),
    ],
)
def test_cuda_visible_devices_is_obeyed(plug_in, launch, tiny, monkeypatch, visible, taken):
    plug_in(H100, H100, BUSY, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    settings = launch(tiny.folder)
    assert settings.gpu_uuids == tuple(map(uuid_of, taken))
    assert settings.pools["decode"].engine.device == ("cuda" if taken else "cpu")


@pytest.mark.parametrize(
    ("visible", "message"),
    [
        ("0,2", "has '2', which does not name one of this machine's 2 GPUs"),
        ("GPU-", "has 'GPU-', which does not name one"),
        ("MIG-0bd5", "names a MIG instance"),
        ("", r"No CUDA GPU .* CUDA_VISIBLE_DEVICES \(now ''\)"),
    ],
)
def test_a_bad_cuda_visible_devices_is_named(plug_in, launch, tiny, monkeypatch, visible, message):
    plug_in(H100, H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(SetupError, match=message):
        launch(tiny.folder, device="cuda")


def test_of_unlike_gpus_the_largest_that_there_are_enough_of_are_taken(
    plug_in, launch, real_model, capsys
):
    model = real_model(LLAMA_8B)
    plug_in(T4, RTX_4090, H100, RTX_4090)
    assert launch(model).gpu_uuids == (uuid_of(2),)
    said = capsys.readouterr().err
    assert "GPU 0 (Tesla T4): the cuda back end needs compute capability 8.0" in said
    assert "GPU 3 (NVIDIA RTX 4090): it is unlike the NVIDIA H100" in said
    assert launch(model, TWO_RANKS).gpu_uuids == (uuid_of(1), uuid_of(3))


def test_ray_is_given_only_the_freest_gpus_that_the_workers_need(plug_in, launch, tiny, capsys):
    plug_in(in_use(H100, 2), H100, H100)
    assert launch(tiny.folder, prefill=1, decode=1).gpu_uuids == (uuid_of(1), uuid_of(2))
    assert "GPU 0 (NVIDIA H100 80GB HBM3): no worker is left for it" in capsys.readouterr().err
    shared = launch(tiny.folder, prefill=2, decode=2)
    assert (len(shared.gpu_uuids), shared.pools["decode"].gpus_each) == (2, 0.5)


@pytest.mark.parametrize(
    ("cards", "policy", "flags", "message"),
    [
        ([BUSY] * 2, "{}", {}, r"No GPU .* GPU 1 .*use 60\.0 GB.* free a GPU, or name the one"),
        ([H100, BUSY, BUSY], TWO_RANKS, {}, "that is 2, and 1 can be used.* exactly 2 to share"),
        ([H100] * 2, TWO_RANKS, {"placement": "split"}, "that is 4, and 2 can be used"),
        ([T4], "{}", {"device": "cuda"}, r"capability 8\.0 or more.*backend to reference"),
        ([], "{}", {"device": "cuda"}, "No CUDA GPU .* --device cpu"),
        ([], "workers: {backend: cuda}", {}, "No CUDA GPU"),
        ([H100], "workers: {backend: cuda}", {"device": "cpu"}, "Remove workers.backend"),
    ],
)
def test_too_few_gpus_are_refused_with_a_cure(plug_in, launch, tiny, cards, policy, flags, message):
    plug_in(*cards)
    with pytest.raises(SetupError, match=message):
        launch(tiny.folder, policy, **flags)


def test_with_only_old_gpus_it_says_that_it_uses_the_cpu(plug_in, launch, tiny, capsys):
    plug_in(T4)
    assert workers_of(launch(tiny.folder)) == {"prefill": 1, "decode": 1}
    assert "Using the CPU, since no GPU will do" in capsys.readouterr().err
    assert launch(tiny.folder, "workers: {backend: reference}").gpu_uuids == (uuid_of(0),)


def test_a_lost_gpu_and_one_in_mig_mode_are_passed_over(plug_in, launch, tiny, monkeypatch, capsys):
    def mig_mode(card):
        if card == 0:
            return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2
        lost, no_mig = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED
        raise pynvml.NVMLError(lost if card == 1 else no_mig)

    plug_in(H100, H100, H100)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", mig_mode)
    assert launch(tiny.folder).gpu_uuids == (uuid_of(2),)
    assert "the driver cannot describe it (GPU is lost)" in capsys.readouterr().err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(SetupError, match=r"it is in MIG mode.* turn MIG off"):
        launch(tiny.folder)


def test_what_the_driver_keeps_for_itself_is_not_counted_as_use(plug_in, monkeypatch):
    plug_in(H100)
    memory = SimpleNamespace(total=1000, reserved=50, free=940)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card, version: memory)
    assert nvml.read_driver().gpus[0].used_bytes == 10


@pytest.mark.parametrize(
    ("code", "evidence", "message"),
    [
        (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            "nvidia3",
            "LD_LIBRARY_PATH .*/usr/local/nvidia/lib64",
        ),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "vendor", "NVML says: Driver Not Loaded"),
    ],
)
def test_a_missing_driver_is_an_error_only_where_there_are_gpus(
    launch, tiny, monkeypatch, tmp_path, code, evidence, message
):
    (devices := tmp_path / "devices").mkdir()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", failing_with(code))
    monkeypatch.setattr(nvml, "DEVICE_FILES", devices)
    monkeypatch.setattr(nvml, "PCI_DEVICES", tmp_path)
    assert launch(tiny.folder).gpu_uuids == ()

    (devices / evidence).write_text("0x10de\n")
    with pytest.raises(SetupError, match=message):
        launch(tiny.folder)
    assert launch(tiny.folder, device="cpu").gpu_uuids == ()


def test_a_driver_that_hangs_does_not_hang_the_launcher(monkeypatch):
    test_ended = threading.Event()
    monkeypatch.setattr(nvml, "_ask_nvml", test_ended.wait)
    monkeypatch.setattr(nvml, "ANSWER_LIMIT_S", 0.01)
    with pytest.raises(SetupError, match="driver does not answer"):
        nvml.read_driver()
    test_ended.set()


def test_the_cuda_of_torch_is_read_as_torch_gives_it():
    built_for = torch.version.cuda
    assert nvml._torch_cuda() == (int(built_for.split(".")[0]) if built_for else None)


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("hotstage.launch.nvml._torch_cuda", None, "torch is a CPU build.* for CUDA 13"),
        ("pynvml.nvmlSystemGetCudaDriverVersion_v2", 12_080, "up to CUDA 12.* to 580 or later"),
        ("sysconfig.get_path", "/no/headers", "cannot compile Python.h.* python3-dev"),
        ("shutil.which", None, "Triton needs a C compiler"),
    ],
)
def test_software_that_cannot_use_the_gpus_is_an_error_and_no_fall_to_the_cpu(
    plug_in, launch, tiny, monkeypatch, target, value, message
):
    plug_in(H100)
    monkeypatch.setattr(target, lambda *arguments: value)
    with pytest.raises(SetupError, match=message):
        launch(tiny.folder)
