"""Whether this router's model may answer a batch, and what the batch waits for if not."""

from hotstage.config.policy.types import ENDPOINT_PATHS
from hotstage.router.runtime.service import Router
from hotstage.store.records import StoredBatch

CURE = "Serve that again before the batch expires, or cancel the batch and send the rest anew."


def awaited_model(batch: StoredBatch, router: Router) -> str | None:
    """Says which model the batch waits for. Returns None if this router may run the batch."""
    name: str | None = router.settings.served_name
    fingerprint = router.system_fingerprint
    if ENDPOINT_PATHS[batch.endpoint] == "embeddings":
        embedding = router.settings.embedding
        name = embedding.served_name if embedding else None
        fingerprint = embedding.system_fingerprint if embedding else None
    if batch.model != name:
        served = " and ".join(router.settings.served_names)
        return f"{batch.id} waits for the model {batch.model}, but this server has {served}. {CURE}"
    # With no fingerprint there is no worker yet, so no line starts.
    if fingerprint and batch.system_fingerprint not in (None, fingerprint):
        return (
            f"{batch.id} waits for the weights that began it, {batch.system_fingerprint}, but "
            f"{name} is now {fingerprint}. {CURE}"
        )
    return None
