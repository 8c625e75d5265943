"""Which texts are copies of one another, and how held-out text is divided so that none lies in both parts."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from ambilm.document import Document, Part, in_part

if TYPE_CHECKING:
    from ambilm.pipelines.corpus.corpus import Corpus

T = TypeVar("T")


def plain_text(text: str) -> str:
    """Return what a text shares with its copies, which may differ in case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def select_part(
    read: Callable[[], Iterable[tuple[int, T]]], part: Part, text_of: Callable[[T], str]
) -> Iterator[tuple[int, T]]:
    """Yield the documents of one part with their numbers. Each call of `read` goes through all of them.

    The test part loses every copy of a validation document, since settings were chosen on that text.
    """
    if part != "test":
        yield from ((number, each) for number, each in read() if in_part(number, part))
        return
    chosen_on = {_digest(text_of(each)) for number, each in read() if in_part(number, "validation")}
    for number, each in read():
        if in_part(number, "test") and _digest(text_of(each)) not in chosen_on:
            yield number, each


def held_out(corpus: "Corpus", part: Part) -> Iterator[Document]:
    """Yield one part of a corpus's held-out documents, a shard at a time.

    `prepare` puts all documents with one text into one shard, so only that shard is searched for copies.
    """
    tokenizer = cache(corpus.tokenizer)  # only the test part needs it
    for shard in range(len(corpus.manifest.holdout)):
        numbered = [(each.id, each) for each in corpus.documents("holdout", shard)]
        for _, document in select_part(numbered.copy, part, lambda each: tokenizer().decode(each.tokens)):
            yield document


def _digest(text: str) -> bytes:
    return hashlib.blake2b(plain_text(text).encode(errors="surrogatepass"), digest_size=8).digest()
