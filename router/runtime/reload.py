"""Applies edits of the policy file while the cluster runs.

The file's bytes are polled rather than its inode watched, because editors and Kubernetes
replace a file by renaming it or by moving a symbolic link.
"""

import asyncio
import codecs
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from hotstage.config.policy.file import Config
from hotstage.config.policy.last_good import keep_last_good, read_last_good
from hotstage.config.policy.load import parse_config, read_file
from hotstage.config.policy.types import Policy
from hotstage.errors import SetupError

POLL_INTERVAL_S = 0.5
# What an emptied file may still hold, in UTF-8 or UTF-16.
BLANK_BYTES = b" \t\r\n\0" + codecs.BOM_UTF8 + codecs.BOM_UTF16

Look = bytes | str  # The file's content, or why it could not be read.

logger = logging.getLogger(__name__)


async def follow_policy(
    path: Path,
    running: Config,
    apply: Callable[[Policy], None],
    refuse: Callable[[str], None],
    *,
    last_good: Path | None = None,
    on_look: Callable[[], None] = lambda: None,
) -> None:
    """Call `apply` or `refuse` once for each edit, for ever.

    `running` is what the file said at start-up, before any flag overrode it. A router that restarts
    while the file is broken goes by the copy in `last_good`.
    """

    async def take(look: Look, is_first_look: bool) -> None:
        # A file that was blank at start-up too has not been emptied.
        may_be_blank = is_first_look and running == Config()
        edited = await asyncio.to_thread(_load, look, path, may_be_blank)
        if changed := running.startup.differences(edited.startup):
            raise SetupError(
                f"{path}: a change to {', '.join(changed)} needs a restart, so none of this edit "
                "applies. Undo that change, or restart."
            )
        if not (is_first_look and _is_same(edited.policy, running.policy)):
            apply(edited.policy)

    is_first_look = True
    async for look in _settled_looks(path):
        try:
            await take(look, is_first_look)
            if last_good and isinstance(look, bytes):
                await asyncio.to_thread(keep_last_good, look, path, last_good)
        except SetupError as error:
            if is_first_look and last_good and (copy := read_last_good(path, last_good)):
                with contextlib.suppress(SetupError):
                    await take(copy, is_first_look)
            refuse(str(error))
        except Exception as error:  # One edit must not put an end to all later ones.
            logger.exception("Could not apply %s", path)
            refuse(f"{path} could not be applied ({type(error).__name__}). See the router's log.")
        is_first_look = False
        on_look()


async def _settled_looks(path: Path) -> AsyncIterator[Look]:
    """Each new content, once two polls in a row agree: a file may be caught half written."""
    previous: Look | None = None
    settled: Look | None = None
    while True:
        look = await asyncio.to_thread(_look, path)
        if look == previous and look != settled:
            settled = look
            yield look
        previous = look
        await asyncio.sleep(POLL_INTERVAL_S)


def _look(path: Path) -> Look:
    try:
        return read_file(path)
    except SetupError as error:
        return str(error)


def _load(look: Look, path: Path, may_be_blank: bool) -> Config:
    if isinstance(look, str):
        raise SetupError(look)
    if not look.strip(BLANK_BYTES) and not may_be_blank:
        raise SetupError(f"{path} is empty. To go back to the defaults, write {{}} in it.")
    return parse_config(look, path)


def _is_same(policy: Policy, other: Policy) -> bool:
    # The order of the classes is their rank, and == on a dict ignores it.
    return policy == other and list(policy.classes) == list(other.classes)
