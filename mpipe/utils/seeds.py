"""Derives every random stream from the run's seed, so no generator state is ever stored."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
