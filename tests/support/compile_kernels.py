"""Runs the cuda engine with every launch turned into a compilation for a GPU that is not there.

Arguments: the compute capability, the dtype and the quantization. It prints what was compiled,
as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from hotstage.engine.backends.cuda.backend import CudaBackend
from hotstage.engine.backends.cuda.runner import CudaEngine
from hotstage.engine.interface import EngineSettings
from hotstage.engine.load import load_backends
from hotstage.protos.worker_pb2 import Sampling
from hotstage.step import Span, Step
from hotstage.tools.gpu_check.shapes import random_model, with_every_feature

capability, dtype, quantization = int(sys.argv[1]), *sys.argv[2:]
compiled = {}


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(function, *arguments, grid, warmup, **options):
    kernel = launch(function, *arguments, grid=grid, warmup=True, **options)
    compiled.setdefault(kernel.hash, (kernel, options, phase))


def describe(kernel, options, phase):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "name": kernel.name,
        "options": options,
        "phase": phase,
        "target": re.search(r"\.target (\w+)", kernel.asm["ptx"])[1],
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted(
            set(re.findall(r"wgmma|mma\.sync|cp\.async|tf32", kernel.asm["ptx"]))
        ),
    }


triton.runtime.driver.set_active(AbsentGpu())
launch, JITFunction.run = JITFunction.run, compile_only

# Llama 8B's heads. The matmul kernel does not depend on the sizes that are cut down.
sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 8208, "head_dim": 128}
model = random_model("8b", num_hidden_layers=1, **sizes)
if quantization == "int8":  # The other variants of kernels ride along, with Gemma's wide heads.
    heads = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = with_every_feature("8b", window=1024, **sizes | heads)
settings = EngineSettings(
    quantization=quantization,
    backend="cuda",
    device="cpu",
    dtype=dtype,
    threads=1,
    kv_blocks=8,
    max_context=4096,
)
backend, _ = load_backends(model, settings)
assert isinstance(backend, CudaBackend)

phase = "start-up"
if (dtype, quantization) == ("bfloat16", "none"):
    backend.tune(timer=lambda work: 1.0)
engine = CudaEngine(backend, backend)


def step(sequences, start, tokens, **sampling):
    span = Span(
        start=start, token_ids=[0] * tokens, tables=[[0] * 256] * 2, sampling=Sampling(**sampling)
    )
    engine.submit(Step(spans=[span] * sequences, layers_per_report=1), lambda layers: None).result()


engine.warm_up(settings.max_context)
phase = "serving"
for sequences, start, tokens in [
    (1, 0, 1),
    (1, 999, 1),
    (16, 0, 1),
    (33, 300, 1),
    (1, 0, 2049),
    (3, 7, 201),
]:
    step(sequences, start, tokens, temperature=1, logprobs=sequences - 1)
json.dump([describe(*entry) for entry in compiled.values()], sys.stdout)
