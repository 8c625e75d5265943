"""Text to ids and boundaries, in batches, without ever producing a special token from its spelling."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import tokenizers

from ambilm.errors import UserError
from ambilm.example import Bools, Ints
from ambilm.io.text import is_unicode
from ambilm.pipelines.boundaries import find_boundaries

_SEGMENT = 1 << 18
"""Longer texts go to the library in segments, since it needs over 100 bytes for each character."""
_SEAM = re.compile(r"(?<=\S)\s|(?<=\w)[，。,.]")
_BETWEEN = "\n\n"
# Byte-level vocabularies spell each byte as a printable character. These stand for 0x80 to 0xBF.
_CONTINUATION_BYTES = [*range(0x122, 0x143), *range(0xA1, 0xAD), 0x143, *range(0xAE, 0xC0)]


@dataclass(frozen=True)
class Encoded:
    """Texts laid end to end."""

    tokens: Ints
    word_start: Bools
    sentence_start: Bools
    lengths: Ints
    """Tokens in each text."""


class Encoder:
    """A working copy of a tokenizer that adds nothing, cuts nothing and draws nothing at random."""

    def __init__(self, serialised: str, special: Collection[int]) -> None:
        spec = json.loads(serialised)
        _hide_special_tokens(spec, special)
        spec["post_processor"] = None
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._added = {token["id"]: token["content"] for token in spec["added_tokens"]}
        stages = (spec["pre_tokenizer"] or {}).get("pretokenizers", [spec["pre_tokenizer"] or {}])
        self._spells_bytes = spec["normalizer"] is None and any(
            stage.get("type") == "ByteLevel" and not stage["add_prefix_space"] for stage in stages
        )

    def ids(self, text: str) -> Ints:
        encodings = self._backend.encode_batch_fast(list(self._segments(text)))
        return np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)

    def with_offsets(self, text: str) -> tuple[Ints, Ints]:
        """The ids, and as [tokens, 2] the characters that each covers."""
        ids, offsets, origin = [], [], 0
        for segment in self._segments(text):
            encoding = self._backend.encode(segment)
            ids.append(np.fromiter(encoding.ids, np.int64, len(encoding)))
            offsets.append(np.fromiter(chain.from_iterable(encoding.offsets), np.int64) + origin)
            origin += len(segment)
        return np.concatenate(ids), np.concatenate(offsets).reshape(-1, 2)

    def batch(self, texts: Sequence[str]) -> Encoded:
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        counted = self._count_offsets(texts, sizes) if self._spells_bytes else None
        tokens, lengths, starts, ends = counted or self._track_offsets(texts, sizes)
        gaps = np.repeat(np.arange(len(texts)) * len(_BETWEEN), lengths)
        first = (np.cumsum(lengths) - lengths)[lengths > 0]
        word, sentence = find_boundaries(_BETWEEN.join(texts), starts + gaps, ends + gaps, first)
        return Encoded(tokens, word, sentence, lengths)

    def _track_offsets(self, texts: Sequence[str], sizes: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        ids: list[int] = []
        offsets: list[int] = []
        owners, counts, widths = [], [], []
        for owner, text in enumerate(texts):
            for segment in self._segments(text):
                encoding = self._backend.encode(segment)
                ids += encoding.ids
                offsets += chain.from_iterable(encoding.offsets)
                owners.append(owner)
                counts.append(len(encoding))
                widths.append(len(segment))
        origins = np.repeat(np.cumsum([0, *widths])[:-1], np.array(counts, np.int64))
        starts, ends = np.fromiter(offsets, np.int64, len(offsets)).reshape(-1, 2).T + origins
        lengths = np.zeros(len(sizes), np.int64)
        np.add.at(lengths, np.array(owners, np.int64), np.array(counts, np.int64))
        return np.fromiter(ids, np.int64, len(ids)), lengths, starts, ends

    def _count_offsets(self, texts: Sequence[str], sizes: Ints) -> tuple[Ints, Ints, Ints, Ints] | None:
        """Byte-level tokens spell their text, so offsets follow from the ids, at far less cost."""
        ids: list[int] = []
        edges = [0]
        for text in texts:
            for segment in self._segments(text):
                ids += self._backend.encode_batch_fast([segment])[0].ids
            edges.append(len(ids))
        tokens = np.fromiter(ids, np.int64, len(ids))
        begun, covered = self._characters
        reached = np.concatenate([[0], np.cumsum(begun.take(tokens))])
        if not np.array_equal(np.diff(reached[edges]), sizes):
            return None
        return tokens, np.diff(edges), reached[1:] - covered.take(tokens), reached[1:]

    @cached_property
    def _characters(self) -> tuple[Ints, Ints]:
        """For each id, how many characters begin in it, and how many it touches."""
        vocabulary = self._backend.get_vocab(with_added_tokens=True)
        begun, inside = np.zeros((2, max(vocabulary.values()) + 1), np.int64)
        spelled = np.frombuffer("".join(f"{token}\0" for token in vocabulary).encode("utf-32-le"), "<u4")
        continues = np.isin(spelled, _CONTINUATION_BYTES)
        firsts = np.cumsum([0, *(len(token) + 1 for token in vocabulary)])[:-1]
        ids = list(vocabulary.values())
        begun[ids], inside[ids] = np.add.reduceat(~continues, firsts, dtype=np.int64) - 1, continues[firsts]
        for index, token in self._added.items():
            begun[index], inside[index] = len(token), 0
        return begun, begun + inside

    def _segments(self, text: str) -> Iterator[str]:
        """Parts of `text` whose tokens, end to end, are those of the whole."""
        if not is_unicode(text):
            raise UserError(f"The text that begins {text[:40]!a} holds bytes that are not UTF-8.")
        start, search = 0, _SEGMENT
        while search < len(text) and (seam := _SEAM.search(text, search)):
            at = seam.start()
            left, right = text[max(at - 256, 0) : at], text[at : at + 256]
            one, other, both = self._backend.encode_batch_fast([left, right, left + right])
            if one.ids + other.ids == both.ids:
                yield text[start:at]
                start, search = at, at + _SEGMENT
            else:
                search = at + _SEGMENT // 16
        yield text[start:]


def _hide_special_tokens(spec: dict[str, Any], special: Collection[int]) -> None:
    """Give special tokens names that no text spells.

    The library's own switch is not enough: a SentencePiece model finds `</s>` in its ordinary vocabulary.
    """
    names = {}
    for token in spec["added_tokens"]:
        if token["id"] in special and len(token["content"]) > 1:  # one character has no other spelling
            names[token["content"]] = f"\U0010fffd\x00\U0010fffc{token['id']}\U0010fffd"
            token.update(content=names[token["content"]], normalized=False)
    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    else:
        for name in names.keys() & model["vocab"].keys():
            model["vocab"][names[name]] = model["vocab"].pop(name)
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            m for m in model["merges"] if not (m[0] in names or m[1] in names or "".join(m) in names)
        ]
