"""The kernels against their twins, and a whole model against the reference back end."""

import random
from dataclasses import replace

import torch

from hotstage.engine.backends.cuda.matmul import STANDARD, TILES
from hotstage.engine.batch import flatten
from hotstage.engine.interface import EngineSettings
from hotstage.engine.load import load_backends
from hotstage.engine.proof.references import TOLERANCES, References, worst_error
from hotstage.models.checkpoint import Checkpoint
from hotstage.models.spec import describe
from hotstage.protos.worker_pb2 import Sampling
from hotstage.step import Span
from hotstage.tools.gpu_check.findings import Check, Figures
from hotstage.tools.gpu_check.processes import in_child
from hotstage.tools.gpu_check.scale import Scale
from hotstage.tools.gpu_check.shapes import random_model
from hotstage.tools.gpu_check.steps import Shape, random_prompt

ROWS = 33
LAYERS = 2  # With more, a random model's rounding errors grow until they could hide a mistake.
MODEL_TOLERANCE = 0.05


async def check_kernels(scale: Scale) -> Figures:
    for model in scale.checked_models:
        for check in await in_child(kernel_checks, scale, model):
            yield check


async def check_model(scale: Scale) -> Figures:
    yield await in_child(_model_check, scale)


def kernel_checks(scale: Scale, model: str) -> list[Check]:
    torch.manual_seed(0)
    twins = References(random_model(model).architecture, torch.bfloat16, torch.device(scale.device))
    int8 = replace(twins, are_int8=True)
    normed = replace(twins, shape=replace(twins.shape, has_head_norms=True))
    longest = scale.long_contexts[0]
    spans = [(0, 23), (longest, 1), (15, 2), (longest - 7, 20)]
    errors = {
        "embed": twins.embed(ROWS),
        "norm": twins.norm(ROWS),
        "gate": twins.gate(ROWS),
        "rotary and KV write": twins.store_kv(spans),
        "attention": twins.attend(spans, window=2 * longest),
        "attention through a window": twins.attend(spans, window=longest // 3),
        "sampler": twins.sample(ROWS),
        "product": twins.multiply(ROWS, STANDARD, adds=True),
        "product in narrow tiles": twins.multiply(ROWS, TILES[1], adds=False),
        "product with int8 weights": int8.multiply(ROWS, STANDARD, adds=True),
        "embed from int8 weights": int8.embed(ROWS),
        "rotary after a norm of each head": normed.store_kv(spans),
    }
    return [
        Check(f"{model}, error of {kernel}", error, at_most=TOLERANCES[twins.dtype])
        for kernel, error in errors.items()
    ]


def _model_check(scale: Scale) -> Check:
    random.seed(0)
    whole = random_model(scale.checked_models[0])
    # With all that any family adds to Llama.
    architecture = replace(
        whole.architecture,
        layers=LAYERS,
        window=scale.context // 2,
        has_qkv_biases=True,
        has_head_norms=True,
    )
    model = replace(whole, architecture=architecture)
    shape = Shape.prefill(scale.context)
    prompt = random_prompt(model.architecture, shape.tokens)
    settings = replace(scale.settings([shape]), backend="cuda")
    actual = _logits(model, settings, prompt)
    expected = _logits(model, replace(settings, backend="reference", dtype="float32"), prompt)
    error = worst_error(actual, expected)
    return Check("error of a model's logits against float32", error, at_most=MODEL_TOLERANCE)


def _logits(model: Checkpoint, settings: EngineSettings, prompt: list[int]) -> torch.Tensor:
    """After a long chunk, and after a decode, which a GPU takes from a graph."""
    _, backend = load_backends(model, settings)
    blocks, rows = list(range(settings.kv_blocks)), []
    for start, token_ids in ((0, prompt[:-1]), (len(prompt) - 1, prompt[-1:])):
        span = Span(start=start, token_ids=token_ids, tables=[blocks], sampling=Sampling())
        backend.begin(flatten([span], []))
        backend.run(range(len(describe(model.architecture))))
        rows.append(torch.tensor(backend.logits()))
    return torch.cat(rows)
