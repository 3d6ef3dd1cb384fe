"""Finds the embedding model, and reads how sentence-transformers would run it."""

import json
import math
from pathlib import Path
from typing import Any

from hotstage.config.policy.startup import EmbeddingModel
from hotstage.config.settings import Embedding, Pooling
from hotstage.engine.weights.identity import identity_of_folder
from hotstage.errors import SetupError
from hotstage.launch import hub

REQUIRED_FILES = ("modules.json", "config.json", "tokenizer.json")
PIPELINES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
# The longer names are those of files saved before sentence-transformers had `pooling_mode`.
POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "cls": "cls",
    "lasttoken": "lasttoken",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
}
CURE = "Name another under `embeddings`, such as sentence-transformers/all-MiniLM-L6-v2."


def find_embedding(model: EmbeddingModel, threads: int) -> Embedding:
    folder = Path(model.id).expanduser()
    if not folder.is_dir():
        folder = hub.fetch_embedding_model(model)
    try:
        return _describe(model, folder.resolve(), threads)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"Cannot read the settings of {model.id} ({error!r}). {CURE}") from None


def _describe(model: EmbeddingModel, folder: Path, threads: int) -> Embedding:
    def refusal(cause: str) -> SetupError:
        return SetupError(f"{model.id} cannot serve embeddings: it {cause}. {CURE}")

    if missing := [name for name in REQUIRED_FILES if not (folder / name).is_file()]:
        raise refusal(f"has no {missing[0]}, so it is no sentence-transformers model")
    if not any(folder.glob("model*.safetensors")):
        raise refusal("has no safetensors weights")
    modules, config = _read(folder / "modules.json"), _read(folder / "config.json")
    pipeline = [module["type"].rpartition(".")[2] for module in modules]
    if pipeline not in PIPELINES:
        raise refusal(f"needs the modules {', '.join(pipeline)}")
    if "auto_map" in config:
        raise refusal("needs code of its own, which Hotstage does not run")
    if _read(folder / "config_sentence_transformers.json").get("default_prompt_name"):
        raise refusal("puts a prompt before each input")
    modes = _pooling_modes(_read(folder / modules[1]["path"] / "config.json"))
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise refusal(f"pools by {' and '.join(modes) or 'no known method'}")

    sentence_config = _read(folder / "sentence_bert_config.json")
    longest = min(
        _read(folder / "tokenizer_config.json").get("model_max_length", math.inf),
        config["max_position_embeddings"],
    )
    return Embedding(
        folder=folder,
        served_name=model.served_name or model.id,
        max_tokens=sentence_config.get("max_seq_length") or longest,
        truncate=model.truncate,
        vocabulary=config["vocab_size"],
        dimensions=config.get("hidden_size") or config["dim"],
        lower_case=sentence_config.get("do_lower_case", False),
        pooling=POOLINGS[modes[0]],
        normalize="Normalize" in pipeline,
        threads=threads,
        weights=identity_of_folder(folder),
    )


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    if modes := config.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else list(modes)
    return [name for name, is_on in config.items() if name.startswith("pooling_mode_") and is_on]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
