"""Text to token ids, with word and sentence starts. `<mask>` in a text never becomes the special token."""

import json
import re
from array import array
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
"""A text of more characters is encoded in segments, since `tokenizers` needs over 100 bytes for each."""
_LONGEST_SEGMENT = 1 << 20
_CUT = re.compile(r"(?<=\S)\s|(?<=\w)[，。,.]")
"""Where a segment may end: before white space or punctuation."""
_BETWEEN = "\n\n"
"""Joins the texts of a batch, so that their boundaries are found in one pass."""
# Byte-level vocabularies spell each byte as a printable character. These stand for 0x80 to 0xBF, the
# bytes that continue a UTF-8 character.
_CONTINUATION_BYTES = [*range(0x122, 0x143), *range(0xA1, 0xAD), 0x143, *range(0xAE, 0xC0)]


@dataclass(frozen=True)
class Encoded:
    """A batch of texts, concatenated. The first three arrays are [total tokens]."""

    tokens: Ints
    word_start: Bools
    sentence_start: Bools
    lengths: Ints
    """[texts]: the number of tokens in each."""


class Encoder:
    """A private copy of a tokenizer, with its post-processor, BPE dropout and special tokens switched off."""

    def __init__(self, serialised: str, special: Collection[int]) -> None:
        spec = json.loads(serialised)
        _hide_special_tokens(spec, special)
        spec["post_processor"] = None
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._added = {token["id"]: token["content"] for token in spec["added_tokens"]}
        stages = (spec["pre_tokenizer"] or {}).get("pretokenizers", [spec["pre_tokenizer"] or {}])
        self._byte_level = spec["normalizer"] is None and any(
            stage.get("type") == "ByteLevel" and not stage["add_prefix_space"] for stage in stages
        )

    def ids(self, text: str) -> Ints:
        encodings = (self._backend.encode_batch_fast([segment])[0] for segment in self._segments(text))
        return np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64)

    def with_offsets(self, text: str) -> tuple[Ints, Ints]:
        """Ids [tokens] and their character spans [tokens, 2]."""
        ids, _, starts, ends = self._offsets_from_backend([text])
        return ids, np.stack([starts, ends], axis=1)

    def batch(self, texts: Sequence[str]) -> Encoded:
        counted = self._offsets_from_ids(texts) if self._byte_level else None
        tokens, lengths, starts, ends = counted or self._offsets_from_backend(texts)
        if len(texts) > 1:  # one long text is spared the copies
            gaps = np.repeat(np.arange(len(texts)) * len(_BETWEEN), lengths)
            starts, ends = starts + gaps, ends + gaps
        first = (np.cumsum(lengths) - lengths)[lengths > 0]
        word, sentence = find_boundaries(_BETWEEN.join(texts), starts, ends, first)
        return Encoded(tokens, word, sentence, lengths)

    def _offsets_from_backend(self, texts: Sequence[str]) -> tuple[Ints, Ints, Ints, Ints]:
        """Ids [tokens], tokens in each text [texts], and each token's start and end [tokens].

        Starts and ends count characters of the concatenated texts.
        """
        ids: list[int] = []
        offsets: list[int] = []
        edges, counts, widths = [0], [], []
        for text in texts:
            for segment in self._segments(text):
                encoding = self._backend.encode(segment)
                ids += encoding.ids
                offsets += chain.from_iterable(encoding.offsets)
                counts.append(len(encoding))
                widths.append(len(segment))
            edges.append(len(ids))
        origins = np.repeat(np.cumsum([0, *widths])[:-1], np.array(counts, np.int64))
        starts, ends = np.fromiter(offsets, np.int64, len(offsets)).reshape(-1, 2).T + origins
        return np.fromiter(ids, np.int64, len(ids)), np.diff(edges), starts, ends

    def _offsets_from_ids(self, texts: Sequence[str]) -> tuple[Ints, Ints, Ints, Ints] | None:
        """The same as `_offsets_from_backend`, but far cheaper, for byte-level tokenizers.

        Their tokens hold every byte of the text, so offsets are running sums of the tokens' lengths.
        None if those sums do not match the texts' lengths.
        """
        ids, edges = array("q"), [0]
        for text in texts:
            for segment in self._segments(text):
                ids.fromlist(self._backend.encode_batch_fast([segment])[0].ids)
            edges.append(len(ids))
        tokens = np.frombuffer(ids, np.int64)
        begun, covered = self._characters
        reached = np.concatenate([[0], np.cumsum(begun.take(tokens))])
        if not np.array_equal(np.diff(reached[edges]), [len(text) for text in texts]):
            return None
        return tokens, np.diff(edges), reached[1:] - covered.take(tokens), reached[1:]

    @cached_property
    def _characters(self) -> tuple[Ints, Ints]:
        """Two [vocabulary] arrays: how many characters begin in each token, and how many it overlaps."""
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
        """Split a long text, at places where a trial shows that the cut changes no token."""
        if not is_unicode(text):
            raise UserError(f"The text that begins {text[:40]!a} holds bytes that are not UTF-8.")
        start = 0
        while len(text) - start > _SEGMENT and (at := self._next_cut(text, start)):
            yield text[start:at]
            start = at
        yield text[start:]

    def _next_cut(self, text: str, start: int) -> int | None:
        search, stop = start + _SEGMENT, start + _LONGEST_SEGMENT
        while cut := _CUT.search(text, search, stop):
            if self._changes_no_token(text, cut.start()):
                return cut.start()
            search = cut.start() + _SEGMENT // 16
        if len(text) <= stop:
            return None
        # Text with no break, such as DNA, is cut inside a word. At worst, a token then differs there.
        return next((at for at in range(stop - 256, stop) if self._changes_no_token(text, at)), stop)

    def _changes_no_token(self, text: str, at: int) -> bool:
        left, right = text[max(at - 256, 0) : at], text[at : at + 256]
        one, other, both = self._backend.encode_batch_fast([left, right, left + right])
        return bool(one.ids + other.ids == both.ids)


def _hide_special_tokens(spec: dict[str, Any], special: Collection[int]) -> None:
    """Rename the special tokens in `spec`, a parsed tokenizer.json, to strings that occur in no text.

    The library's `encode_special_tokens` is not enough: SentencePiece also has `</s>` as a plain piece.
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
        merges = model["merges"]
        model["merges"] = [m for m in merges if not (m[0] in names or m[1] in names or "".join(m) in names)]
