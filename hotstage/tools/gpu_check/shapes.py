"""Models with a real one's shape and random weights, which need no download."""

from dataclasses import replace
from pathlib import Path

from hotstage.models.architecture import read_architecture
from hotstage.models.checkpoint import Checkpoint

LLAMA_3 = {
    "model_type": "llama",
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
CONFIGS = {
    "1b": LLAMA_3
    | {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
    },
    "8b": LLAMA_3 | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336},
    "toy": LLAMA_3
    | {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 100,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 1200,
    },
}


def random_model(name: str) -> Checkpoint:
    architecture = read_architecture(CONFIGS[name], name)
    return Checkpoint(
        name=name, folder=Path(), architecture=architecture, eos_ids=(), weight_files=()
    )


def with_layers(model: Checkpoint, layers: int) -> Checkpoint:
    return replace(model, architecture=replace(model.architecture, layers=layers))
