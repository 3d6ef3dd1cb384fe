"""The decode pool's deployment."""

from ray import serve

from hotstage.config.policy.types import DECODE
from hotstage.worker.actor import WorkerActor


@serve.deployment(name=DECODE)
class DecodeActor(WorkerActor):
    role = DECODE
