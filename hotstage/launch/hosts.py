"""Settings for a Ray cluster that is joined, whose hosts need not be like this one.

Only the models' descriptions are fetched here. Each replica fetches the same commits on its own
host, and a worker then sizes its KV pool from what it finds there.
"""

import logging
from dataclasses import replace

from hotstage.config.policy.file import Config
from hotstage.config.policy.last_good import read_last_good
from hotstage.config.policy.load import load_config, parse_config
from hotstage.config.policy.startup import Model, Startup
from hotstage.config.policy.types import DECODE, PREFILL
from hotstage.config.settings import EMBEDDER, LAST_GOOD_POLICY, ROUTER, ClusterSettings, Pool
from hotstage.engine.interface import EngineSettings
from hotstage.engine.weights.identity import pinned
from hotstage.errors import SetupError
from hotstage.launch import hub
from hotstage.launch.embedding import find_embedding
from hotstage.launch.options import Options
from hotstage.launch.prepare import describe_cluster, fetch_weights
from hotstage.launch.replica import fit_to_given_cores, fit_to_given_gpu
from hotstage.launch.sizing import checked_degrees
from hotstage.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def prepare_for_hosts(options: Options) -> ClusterSettings:
    config = _config_or_last_good(options)
    _check(options, config.startup)
    settings = describe_cluster(options, config, _unsized_pools, options.worker_cpus or 1)
    if hub.has_weights(settings.checkpoint):  # Otherwise a router learns them from its workers.
        settings = replace(settings, checkpoint=pinned(settings.checkpoint))
    return replace(settings, has_joined_a_cluster=True, fit_to_host=fit_to_host)


def fit_to_host(settings: ClusterSettings, deployment: str) -> ClusterSettings:
    if deployment in (ROUTER, EMBEDDER):
        return _with_tokenizers(settings)
    checkpoint, *drafts = models = [_find_here(model) for model in settings.checkpoints]
    pool = settings.pools[deployment]
    engine = replace(pool.engine, draft=drafts[0] if drafts else None)
    settings = replace(settings, checkpoint=checkpoint).with_engine(deployment, engine)
    fit = fit_to_given_gpu if pool.gpus_each else fit_to_given_cores
    settings = fit(settings, deployment)
    for needed in models:
        fetch_weights(needed)
    return settings


def _config_or_last_good(options: Options) -> Config:
    """Nobody watches a cluster restart in the night, so a broken edit must not keep it down."""
    if options.config is None:
        return Config()
    try:
        return load_config(options.config)
    except SetupError as error:
        if options.state_dir is None:
            raise
        last_good = read_last_good(options.config, options.state_dir / LAST_GOOD_POLICY)
        if last_good is None:
            raise
        log.warning("Starting with the last good policy. %s", error)
        return parse_config(last_good, options.config)


def _check(options: Options, startup: Startup) -> None:
    if options.device == "auto":
        raise SetupError("The hosts may be unlike this one. Give --device cpu or --device cuda.")
    options.check_backend(startup.workers.backend)
    if not (options.port and options.grpc_port) or options.port == options.grpc_port:
        raise SetupError("Every router takes the same two ports. Give two that differ, and not 0.")
    if options.routers > 1 and not startup.store:
        raise SetupError("Several routers need Redis. Set `store` in the policy file.")
    if unknown := options.node_groups.keys() - {PREFILL, DECODE, ROUTER}:
        raise SetupError(f"A node group is for prefill, decode or router, not {min(unknown)!r}.")


def _unsized_pools(
    checkpoint: Checkpoint, startup: Startup, options: Options, draft: Checkpoint | None
) -> dict[str, Pool]:
    """Enough for Ray to place the workers. A rank has a whole GPU."""
    counts = options.worker_counts()
    degrees = checked_degrees(checkpoint, startup, counts)
    longest = checkpoint.architecture.max_positions
    engine = EngineSettings(
        backend="cuda" if options.device == "cuda" else "cpu",
        device=options.device,
        dtype="bfloat16" if options.dtype == "auto" else options.dtype,
        threads=options.worker_cpus or 1,
        kv_blocks=0,
        max_context=startup.model.max_context or min(longest, startup.workers.kv_tokens or longest),
        quantization=startup.model.quantization,
        draft=draft,
    )
    return {
        role: Pool(
            workers=least,
            max_workers=most,
            gpus_each=float(options.device == "cuda"),
            engine=replace(engine, ranks=degrees[role]),
        )
        for role, (least, most) in counts.items()
    }


def _with_tokenizers(settings: ClusterSettings) -> ClusterSettings:
    embedding, described = settings.embedding, settings.startup.embeddings
    if embedding and described and not embedding.folder.is_dir():
        pinned = replace(described, revision=embedding.folder.name)
        embedding = find_embedding(pinned, embedding.threads)
    return replace(settings, checkpoint=_find_here(settings.checkpoint), embedding=embedding)


def _find_here(checkpoint: Checkpoint) -> Checkpoint:
    """The hub's cache names a folder after its commit."""
    if checkpoint.folder.is_dir():
        hub.complete_description(checkpoint.name, checkpoint.folder)
        return checkpoint
    found = hub.find_model(Model(id=checkpoint.name, revision=checkpoint.folder.name))
    return replace(found, pinned_identity=checkpoint.pinned_identity)
