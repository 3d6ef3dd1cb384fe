"""The embedding model as a Ray Serve replica. The router calls it once for each batch."""

import numpy as np
from numpy.typing import NDArray
from ray import serve

from hotstage.config.settings import EMBEDDER, ClusterSettings


@serve.deployment(name=EMBEDDER)
class EmbedderActor:
    def __init__(self, settings: ClusterSettings) -> None:
        # Imported here, since the launcher imports this file but needs no torch.
        import torch

        from hotstage.embedder.encoder import Encoder

        embedding = settings.for_replica(EMBEDDER).embedding
        assert embedding is not None
        torch.set_num_threads(embedding.threads)
        self._encoder = Encoder(embedding)

    async def encode(self, inputs: list[list[int]], in_idle_time: bool) -> NDArray[np.float32]:
        return await self._encoder.encode(inputs, in_idle_time)
