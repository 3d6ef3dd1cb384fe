"""Holds each tenant to its `max_storage`."""

from collections.abc import Callable

from hotstage.config.policy.types import Policy
from hotstage.store.backend import NoRoomError
from hotstage.store.open import Store

MIN_FILE_BYTES = 256_000  # Even an empty file counts as this much, which bounds the files.


class OverQuotaError(NoRoomError):
    code = "storage_quota_exceeded"

    def __init__(self) -> None:
        super().__init__(
            "Your files and results would exceed your storage quota. "
            "Delete some files, or ask the operator to raise max_storage."
        )


class StorageQuotas:
    def __init__(self, store: Store, policy: Callable[[], Policy]) -> None:
        self._store = store
        self._policy = policy

    async def room_bytes(self, tenant: str) -> int:
        """How much more the tenant may store. It is negative if the tenant is over its quota."""
        sizes = {
            file.id: file.size_bytes
            async for file in self._store.files.of(tenant, None, descending=False)
        }
        result_bytes = 0
        for batch in await self._store.batches.open():
            if batch.tenant == tenant and not batch.has_ended:
                sizes.setdefault(batch.input_file_id, batch.input_bytes)  # Kept even if deleted.
                result_bytes += batch.result_bytes
        file_bytes = sum(max(size_bytes, MIN_FILE_BYTES) for size_bytes in sizes.values())
        return self._policy().max_storage_of(tenant) - file_bytes - result_bytes
