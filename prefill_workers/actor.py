"""The prefill pool's deployment."""

from ray import serve

from hotstage.config.policy.types import PREFILL
from hotstage.worker.actor import WorkerActor


@serve.deployment(name=PREFILL)
class PrefillActor(WorkerActor):
    role = PREFILL
