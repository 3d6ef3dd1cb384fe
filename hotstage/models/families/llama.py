"""Llama 2 and 3, and SmolLM2."""

from hotstage.models.builder import Builder, Config
from hotstage.models.spec import Layer, ModelSpec
from hotstage.models.unsupported import UnsupportedError

CLASS_NAME = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}


def describe(config: Config) -> ModelSpec:
    config = DEFAULTS | config
    # transformers would apply a window to a Llama's output, but not to its prompt.
    whole = config["max_position_embeddings"]
    if (config.get("sliding_window") or whole) < whole:
        raise UnsupportedError("a sliding window in a Llama (sliding_window)")
    build = Builder(config)
    rope = build.rope()

    def layer(index: int) -> Layer:
        return build.layer(index, build.attention(index, window=build.window(index), rope=rope))

    return build.model(layer)
