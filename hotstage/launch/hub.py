"""Finds a model in a folder, in the local cache or on the hub, in that order.

The description comes first and the weights later, so that a model that cannot run is refused
before the long download. A model that is wholly cached causes no network traffic.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    disable_progress_bars,
    filter_repo_objects,
)

from hotstage.engine.checkpoint import (
    ADAPTER,
    SHARD_INDEX,
    TOKENIZER,
    Checkpoint,
    check_weights,
    open_checkpoint,
)
from hotstage.errors import SetupError
from hotstage.policy.types import EmbeddingModel, Model
from hotstage.progress import announce

DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    ADAPTER,
    SHARD_INDEX,
]
EMBEDDING_FILES = ("*.json", "model*.safetensors")
LISTING_S = 30


def find_model(model: Model) -> Checkpoint:
    folder = Path(model.id).expanduser()
    if folder.is_dir():
        checkpoint = open_checkpoint(folder.resolve(), model.id)
        check_weights(checkpoint)
    else:
        checkpoint = _cached(model) or _describe(model)
    if not (checkpoint.folder / TOKENIZER).is_file():
        raise SetupError(
            f"{model.id} has no tokenizer.json. Load its tokenizer with transformers, save it "
            "in a folder with the model, and serve that folder."
        )
    return checkpoint


def has_weights(checkpoint: Checkpoint) -> bool:
    return all((checkpoint.folder / name).is_file() for name in checkpoint.weight_files)


def download_weights(checkpoint: Checkpoint) -> None:
    commit = checkpoint.folder.name  # The same one that the description came from.
    with _explaining_errors(checkpoint.name, revision=None):
        for name in checkpoint.weight_files:  # On this thread, so that Ctrl-C stops it.
            hf_hub_download(checkpoint.name, name, revision=commit)


def fetch_embedding_model(model: EmbeddingModel) -> Path:
    def snapshot(*patterns: str, cached: bool = False) -> Path:
        folder = snapshot_download(
            model.id,
            revision=model.revision,
            allow_patterns=list(patterns),
            local_files_only=cached,
        )
        return Path(folder)

    with contextlib.suppress(LocalEntryNotFoundError, HFValidationError):
        folder = snapshot(*EMBEDDING_FILES, cached=True)
        if (folder / "model.safetensors").is_file() and (folder / "modules.json").is_file():
            return folder
    announce("Downloading the embedding model")
    with _explaining_errors(model.id, model.revision, "embeddings"), disable_progress_bars():
        folder = snapshot("*.json")
        # The weights come last, so that a cache that has them has everything.
        return snapshot(*EMBEDDING_FILES) if (folder / "modules.json").is_file() else folder


def _cached(model: Model) -> Checkpoint | None:
    required = ["config.json", TOKENIZER]
    try:
        folder = snapshot_download(
            model.id, revision=model.revision, allow_patterns=required, local_files_only=True
        )
    except (LocalEntryNotFoundError, HFValidationError):
        return None
    if not all(Path(folder, name).is_file() for name in required):
        return None
    checkpoint = open_checkpoint(Path(folder), model.id)
    return checkpoint if has_weights(checkpoint) else None


def _describe(model: Model) -> Checkpoint:
    """File by file: a snapshot needs a listing of the whole commit, which a mirror may lack."""
    with _explaining_errors(model.id, model.revision), disable_progress_bars():
        files = model_info(model.id, revision=model.revision, timeout=LISTING_S).siblings or []
        names = [file.rfilename for file in files]
        folder, revision = None, model.revision
        for name in filter_repo_objects(names, allow_patterns=DESCRIPTION_FILES):
            path = Path(hf_hub_download(model.id, name, revision=revision))
            folder = path.parents[name.count("/")]
            revision = folder.name  # The rest come from the same commit.
    if folder is None:
        raise SetupError(f"{model.id} has no config.json. Give a model in the Hugging Face format.")
    return open_checkpoint(folder, model.id)


@contextlib.contextmanager
def _explaining_errors(model_id: str, revision: str | None, key: str = "model") -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise SetupError(
            f"{model_id} is gated. Accept its terms at https://huggingface.co/{model_id}, then "
            "run `hf auth login` or set HF_TOKEN."
        ) from None
    except RevisionNotFoundError:
        raise SetupError(
            f"{model_id} has no revision {revision!r}. Correct {key}.revision, or remove it."
        ) from None
    except (RepositoryNotFoundError, HFValidationError):
        raise SetupError(
            f"{model_id} is neither a folder nor a model on the hub. Check its spelling; for a "
            "private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The hub's HTTP library, and so its errors, vary by version.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        spelling = f"its spelling, {key}.revision" if revision else "its spelling"
        raise SetupError(
            f"Cannot download {model_id} ({cause}). Check {spelling}, the network and the "
            "free disk space, or name a folder instead."
        ) from None
