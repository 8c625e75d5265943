"""Where `prepare` puts a document: a hash of its text, called the key, decides its split and its shard."""

import hashlib

from ambilm.pipelines.corpus.manifest import Manifest

KEYS = 1 << 63


def key_of(text: str) -> int:
    """Return a text's key, which lies below `KEYS`. Stored corpora rest on it, so it must never change."""
    return int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:8], "big") >> 1


def likely_shards(manifest: Manifest, keys: list[int]) -> list[int]:
    """Return the training shard in which a document with each key would most likely lie.

    The lowest keys are held out, and the rest are divided evenly. The manifest does not say where the two
    meet, so that is estimated from their documents, and a key near a shard's edge may be put beside it.
    """
    held_out = sum(shard.documents for shard in manifest.holdout)
    edge = held_out / (held_out + sum(shard.documents for shard in manifest.train))
    count = len(manifest.train)
    shards = (int((key / KEYS - edge) / (1 - edge) * count) for key in keys)
    return [min(max(shard, 0), count - 1) for shard in shards]
