import json
from dataclasses import replace

import pynvml
import pytest

from hotstage.launch.options import Options
from hotstage.launch.prepare import prepare
from hotstage.models.architecture import read_architecture
from tests.support.cuda import Host, nvml
from tests.support.needs import data_file, module, program


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """A function that makes NVML show these cards, on a host with a CUDA build of torch."""
    module("triton")
    program("gcc")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr("hotstage.launch.nvml._torch_cuda", lambda: nvml.CUDA_MAJOR)

    def plug_in(*cards):
        for name, function in nvml.functions(Host(tmp_path, cards)).items():
            monkeypatch.setattr(pynvml, name, function)

    return plug_in


@pytest.fixture
def real_model(tiny, monkeypatch):
    """A function that stands a published config.json in for the hub, and returns the model's id."""
    monkeypatch.setattr("hotstage.launch.hub.fetch_weights", lambda checkpoint: None)

    def real_model(name):
        config = json.loads(data_file(f"models/configs/{name}_config.json").read_text())
        checkpoint = replace(tiny, name=name, architecture=read_architecture(config, name))
        monkeypatch.setattr("hotstage.launch.hub.find_model", lambda model: checkpoint)
        return name

    return real_model


@pytest.fixture
def launch(tmp_path):
    """A function that returns the settings which `hotstage serve` would start a cluster with."""

    def launch(model, policy="{}", **flags):
        path = tmp_path / "policy.yaml"
        path.write_text(policy)
        return prepare(Options(model=str(model), config=path, port=0, grpc_port=0, **flags))

    return launch
