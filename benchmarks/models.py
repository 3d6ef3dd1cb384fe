"""The model of a benchmark that runs an engine with no cluster around it."""

from hotstage.config.policy.startup import Model
from hotstage.launch import hub
from hotstage.models.checkpoint import Checkpoint


def fetch_model(model_id: str | None) -> Checkpoint:
    checkpoint = hub.find_model(Model(id=model_id) if model_id else Model())
    hub.fetch_weights(checkpoint)
    return checkpoint
