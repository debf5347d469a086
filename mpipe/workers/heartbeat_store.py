"""Carries each worker's status to the others, apart from the links that training uses.

`exchange` posts this rank's status and returns every rank's latest, which is empty before its first.
"""

import os

import torch.distributed as dist

STATUS_BYTES = 2048


class FileHeartbeatStore:
    """Overwrites each rank's slot of a file in place. torch's `FileStore` would grow with every status."""

    def __init__(self, folder: str, rank: int, size: int) -> None:
        self._file, self._rank, self._size = os.open(f"{folder}/heartbeats", os.O_RDWR | os.O_CREAT, 0o600), rank, size

    def exchange(self, status: bytes) -> list[bytes]:
        os.pwrite(self._file, status.ljust(STATUS_BYTES), self._rank * STATUS_BYTES)
        return [os.pread(self._file, STATUS_BYTES, rank * STATUS_BYTES).strip(b"\0 ") for rank in range(self._size)]


class TcpHeartbeatStore:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        # A connection of its own, since the main thread holds the store's lock while it waits for a key.
        self._store: dist.Store = store.clone()  # type: ignore[attr-defined]
        self._keys, self._rank = [f"status/{each}" for each in range(size)], rank

    def exchange(self, status: bytes) -> list[bytes]:
        self._store.set(self._keys[self._rank], status.decode())
        if not self._store.check(self._keys):
            return [status if rank == self._rank else b"" for rank in range(len(self._keys))]
        return self._store.multi_get(self._keys)


HeartbeatStore = FileHeartbeatStore | TcpHeartbeatStore
