"""Puts an engine together."""

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.engine import ModelEngine
from hotstage.engine.interface import Backend, EngineSettings


def load_backend(checkpoint: Checkpoint, settings: EngineSettings) -> Backend:
    # Imported here, so that only a process that runs a model pays for torch or the compiler.
    from hotstage.engine.weights import Weights

    weights = Weights(checkpoint, settings.dtype)
    if settings.backend == "cpu":
        from hotstage.engine.cpu.backend import CpuBackend

        return CpuBackend(checkpoint, weights, settings)

    from hotstage.engine.reference import ReferenceBackend

    return ReferenceBackend(checkpoint, weights, settings)


def load_engine(checkpoint: Checkpoint, settings: EngineSettings) -> ModelEngine:
    return ModelEngine(checkpoint.architecture, load_backend(checkpoint, settings))
