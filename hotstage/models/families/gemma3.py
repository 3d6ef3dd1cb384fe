"""The text model in a multimodal Gemma 3. Its vision tower is not loaded."""

from hotstage.models.builder import Config
from hotstage.models.families import gemma3_text
from hotstage.models.spec import ModelSpec
from hotstage.models.unsupported import refuse_common_keys

CLASS_NAME = "Gemma3ForConditionalGeneration"


def describe(config: Config) -> ModelSpec:
    text = config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    refuse_common_keys(text)
    return gemma3_text.describe(text, prefix="language_model.")
