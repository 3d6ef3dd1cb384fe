"""From flags to a cluster's settings. The quick checks come before the long download."""

import contextlib
import errno
from dataclasses import replace

from hotstage.engine.checkpoint import Checkpoint, check_weights, vocabulary_in
from hotstage.engine.load import load_engine
from hotstage.errors import SetupError
from hotstage.launch import hub
from hotstage.launch.embedding import find_embedding
from hotstage.launch.machine import survey
from hotstage.launch.options import Options
from hotstage.launch.security import check_tls, find_access
from hotstage.launch.sizing import size_pools
from hotstage.net import listen
from hotstage.policy.load import load_policy
from hotstage.policy.types import Model, Policy
from hotstage.progress import announce
from hotstage.settings import ClusterSettings, WatchedFile


def prepare(options: Options) -> ClusterSettings:
    file = None
    if options.config:
        file = WatchedFile(path=options.config.absolute(), policy=load_policy(options.config))
    access = find_access(options)
    policy = access.applied_to(_with_flags(file.policy if file else Policy(), options))
    tls = check_tls(options)
    port, grpc_port = _check_ports(options)
    checkpoint = hub.find_model(policy.model)
    draft = _find_draft(policy.model.draft, checkpoint) if policy.model.draft else None
    machine = survey(look_for_gpus=options.device != "cpu")
    pools = size_pools(checkpoint, policy, options, machine, draft)
    if policy.model.chat_template:
        _check_template(checkpoint, policy.model.chat_template)
    embedding = find_embedding(policy.embeddings, machine.cores) if policy.embeddings else None
    fetch_weights(checkpoint)
    if draft:
        fetch_weights(draft)
    return ClusterSettings(
        policy=policy,
        policy_file=file,
        embedding=embedding,
        checkpoint=checkpoint,
        served_name=policy.model.served_name or policy.model.id,
        max_context=min(pool.engine.max_context for pool in pools.values()),
        placement=options.placement,
        pools=pools,
        host=options.host,
        port=port,
        grpc_port=grpc_port,
        tls=tls,
        access=access,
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


def _with_flags(policy: Policy, options: Options) -> Policy:
    if not options.model or options.model == policy.model.id:
        return policy
    # A revision belongs to the model that the file names.
    model: Model = replace(policy.model, id=options.model, revision=None)
    return replace(policy, model=model)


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
    from hotstage.router.request import ApiError
    from hotstage.router.text import Text

    try:
        Text(checkpoint.folder, template).encode_chat([{"role": "user", "content": "Hello"}])
    except ApiError as error:
        cause = str(error.__context__).rstrip(".")
        raise SetupError(f"model.chat_template fails on a simple chat: {cause}. Mend it.") from None
