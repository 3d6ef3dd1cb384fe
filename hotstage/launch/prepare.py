"""From flags to a cluster's settings. The quick checks come before the long download."""

import contextlib
import errno
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from hotstage.config.policy.file import Config
from hotstage.config.policy.load import load_config
from hotstage.config.policy.startup import Model, Startup
from hotstage.config.settings import ClusterSettings, Pool, WatchedFile
from hotstage.engine.load import load_engine
from hotstage.engine.weights.identity import pinned
from hotstage.errors import SetupError
from hotstage.launch import hub
from hotstage.launch.embedding import find_embedding
from hotstage.launch.gpus import choose_gpus
from hotstage.launch.machine import survey
from hotstage.launch.options import Options
from hotstage.launch.replica import fit_to_chosen_gpu
from hotstage.launch.security import check_tls, cluster_secret, find_access
from hotstage.launch.sizing import size_pools
from hotstage.models.checkpoint import Checkpoint, check_weights, vocabulary_in
from hotstage.net import listen
from hotstage.progress import announce


def prepare(options: Options) -> ClusterSettings:
    """For a cluster on this machine."""
    if options.routers != 1 or options.worker_cpus or options.node_groups:
        raise SetupError("--routers, --worker-cpus and --node-group need --address. Remove them.")
    config = load_config(options.config)
    port, grpc_port = _check_ports(options)
    options = replace(options, port=port, grpc_port=grpc_port)
    choice = choose_gpus(options, config.startup)
    for line in choice.report():
        print(line, file=sys.stderr)
    machine = replace(survey(), gpus=choice.taken)
    settings = describe_cluster(
        options, config, partial(size_pools, machine=machine), machine.cores
    )
    for checkpoint in settings.checkpoints:
        fetch_weights(checkpoint)
    settings = replace(settings, checkpoint=pinned(settings.checkpoint))
    if not machine.gpus:
        return settings
    uuids = tuple(gpu.uuid for gpu in machine.gpus)
    return replace(settings, gpu_uuids=uuids, fit_to_host=partial(fit_to_chosen_gpu, machine.gpus))


def describe_cluster(
    options: Options, config: Config, size: Callable[..., dict[str, Pool]], cores: int
) -> ClusterSettings:
    """It fetches no weights but the embedding model's."""
    access = find_access(options)
    policy, startup = access.applied_to(config.policy), _with_flags(config.startup, options)
    tls = check_tls(options)
    checkpoint = hub.find_model(startup.model)
    draft = _find_draft(startup.model.draft, checkpoint) if startup.model.draft else None
    pools = size(checkpoint, startup, options, draft=draft)
    if startup.model.chat_template:
        _check_template(checkpoint, startup.model.chat_template)
    path = options.config
    return ClusterSettings(
        startup=startup,
        policy=policy,
        policy_file=WatchedFile(path=path.absolute(), config=config) if path else None,
        state_dir=options.state_dir and options.state_dir.resolve(),
        files_dir=options.files_dir and options.files_dir.resolve(),
        embedding=find_embedding(startup.embeddings, cores) if startup.embeddings else None,
        checkpoint=checkpoint,
        served_name=startup.model.served_name or startup.model.id,
        max_context=min(pool.engine.max_context for pool in pools.values()),
        placement=options.placement,
        pools=pools,
        host=options.host,
        port=options.port,
        grpc_port=options.grpc_port,
        tls=tls,
        access=access,
        secret=cluster_secret(),
        routers=options.routers,
        node_groups=options.node_groups,
        scale_down_after_s=options.scale_down_after,
        log_format=options.log_format,
        load_engine=load_engine,
    )


def fetch_model(model_id: str | None) -> Checkpoint:
    checkpoint = hub.find_model(Model(id=model_id) if model_id else Model())
    fetch_weights(checkpoint)
    return checkpoint


def fetch_weights(checkpoint: Checkpoint) -> None:
    if not hub.has_weights(checkpoint):
        announce("Downloading the weights")
        hub.download_weights(checkpoint)
    check_weights(checkpoint)


def _find_draft(draft_id: str, checkpoint: Checkpoint) -> Checkpoint:
    draft = hub.find_model(Model(id=draft_id))
    if vocabulary_in(draft.folder) != vocabulary_in(checkpoint.folder):
        raise SetupError(
            f"{draft_id} cannot draft for {checkpoint.name}, because their tokens differ. "
            "Set model.draft to a smaller model of the same family."
        )
    return draft


def _with_flags(startup: Startup, options: Options) -> Startup:
    if not options.model or options.model == startup.model.id:
        return startup
    # A revision belongs to the model that the file names.
    model: Model = replace(startup.model, id=options.model, revision=None)
    return replace(startup, model=model)


def _check_ports(options: Options) -> list[int]:
    """The two ports, with 0 replaced by a free one."""
    if options.port == options.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {options.port}. Change one of them.")
    ports = []
    with contextlib.ExitStack() as sockets:
        for flag, port in (("--port", options.port), ("--grpc-port", options.grpc_port)):
            try:
                ports.append(sockets.enter_context(listen(options.host, port)).getsockname()[1])
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise SetupError(
                        f"Port {port} is in use. Stop what is using it, or give another {flag}."
                    ) from None
                cause = str(error.strerror).partition(" (")[0]
                raise SetupError(
                    f"Cannot listen on {options.host}, port {port}: {cause}. "
                    f"Check --host and {flag}."
                ) from None
    return ports


def _check_template(checkpoint: Checkpoint, template: str) -> None:
    # Imported here: transformers takes seconds, and only a template of one's own needs it.
    from hotstage.router.errors import ApiError
    from hotstage.router.processing.tokenizer import Tokenizer

    try:
        Tokenizer(checkpoint.folder, template).encode_chat([{"role": "user", "content": "Hello"}])
    except ApiError as error:
        cause = str(error.__context__).rstrip(".")
        raise SetupError(f"model.chat_template fails on a simple chat: {cause}. Mend it.") from None
