"""Puts an engine together.

Most imports are inside the functions, so that only a process that runs a model pays for torch,
and only for the compiler that its back end uses.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from hotstage.engine.checkpoint import Checkpoint
from hotstage.engine.drafting import DraftingEngine
from hotstage.engine.engine import ModelEngine
from hotstage.engine.interface import Backend, Engine, EngineSettings
from hotstage.engine.model import parameter_count

if TYPE_CHECKING:
    from hotstage.engine.group import Group


def load_engine(checkpoint: Checkpoint, settings: EngineSettings) -> Engine:
    """With several ranks, each of the others must be running `run_follower`."""
    engine = _load_model(checkpoint, settings)
    if settings.draft is None:
        return engine
    draft_model = _load_model(settings.draft, replace(settings, ranks=1))
    own_share = checkpoint.architecture.share(settings.ranks)
    cost = parameter_count(settings.draft.architecture) / parameter_count(own_share)
    return DraftingEngine(engine, draft_model, cost)


def _load_model(checkpoint: Checkpoint, settings: EngineSettings) -> Engine:
    own, whole = load_backends(checkpoint, settings)
    if settings.backend != "cuda":
        return ModelEngine(checkpoint.architecture, whole)

    from hotstage.engine.cuda.backend import CudaBackend
    from hotstage.engine.cuda.engine import CudaEngine

    assert isinstance(own, CudaBackend)
    return CudaEngine(checkpoint.architecture, whole, own)


def load_backends(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[Backend, Backend]:
    """The first rank's back end, and the one that runs the whole model. With one rank, the same."""
    from hotstage.engine.ranks import Leader, meet_followers

    group, followers = meet_followers(settings)
    own = _load_share(checkpoint, settings, group)
    if not followers:
        return own, own
    return own, Leader(own, followers)


def run_follower(checkpoint: Checkpoint, settings: EngineSettings, rank: int) -> None:
    from hotstage.engine.ranks import follow, meet_leader

    group, leader = meet_leader(settings, rank)
    follow(leader, _load_share(checkpoint, settings, group))


def _load_share(checkpoint: Checkpoint, settings: EngineSettings, group: "Group") -> Backend:
    from hotstage.engine.weights import Weights

    weights = Weights(checkpoint, settings, group.rank)
    match settings.backend:
        case "cpu":
            from hotstage.engine.cpu.backend import CpuBackend

            return CpuBackend(checkpoint, weights, settings, group)
        case "cuda":
            from hotstage.engine.cuda.backend import CudaBackend

            return CudaBackend(checkpoint, weights, settings, group)
        case "reference":
            from hotstage.engine.reference import ReferenceBackend

            return ReferenceBackend(checkpoint, weights, settings, group)
