"""Small synthetic corpora for any test that needs data."""

import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from ambilm.pipelines.corpus.manifest import Packing
from ambilm.pipelines.prepare.preparation import prepare
from ambilm.pipelines.tokenizer import SMALLEST, Tokenizer

WORDS = "the a cat dog bird sees likes hears small old red and then near river garden".split()  # noqa: SIM905


def make_texts(documents: int = 200, seed: int = 0) -> list[str]:
    """Documents of one to six sentences. Each word has two successors, whatever the seed, so models learn."""
    rng = random.Random(seed)

    def sentence() -> str:
        places = [rng.randrange(len(WORDS))]
        for _ in range(rng.randint(2, 7)):
            places.append((5 * places[-1] + rng.choice((1, 1, 1, 4))) % len(WORDS))
        return " ".join(WORDS[place] for place in places).capitalize() + "."

    return [" ".join(sentence() for _ in range(rng.randint(1, 6))) for _ in range(documents)]


def make_tokenizer(vocab_size: int = 301) -> Tokenizer:
    """Exactly `vocab_size` tokens (48 or more). From 260 up it is byte-level, and so encodes any text."""
    rng = random.Random(0)
    filler = ["".join(rng.choices("abcdeghiklmnorst", k=8)) for _ in range(vocab_size // 2)]
    texts = [*make_texts(), *filler]
    if vocab_size >= SMALLEST:
        tokenizer = Tokenizer.train(texts, vocab_size)
    else:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.decoder = tokenizers.decoders.Metaspace()
        special = ["<s>", "<pad>", "</s>", "<mask>", "<unk>"]
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size, special_tokens=special, show_progress=False
        )
        backend.train_from_iterator(texts, trainer)
        tokenizer = Tokenizer(backend)
    assert tokenizer.vocabulary.size == vocab_size
    return tokenizer


def write_jsonl(path: Path, texts: Sequence[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def make_corpus(
    folder: Path,
    *,
    seq_len: int = 32,
    documents: int = 200,
    vocab_size: int = 301,
    packing: Packing = "documents",
    seed: int = 0,
    holdout: float = 0.1,
) -> Path:
    """Prepare `make_texts` into `folder`, which is new or empty. The tokenizer does not depend on `seed`."""
    with tempfile.TemporaryDirectory() as scratch:
        prepare(
            write_jsonl(Path(scratch, "texts.jsonl"), make_texts(documents, seed)),
            folder,
            tokenizer=make_tokenizer(vocab_size),
            seq_len=seq_len,
            packing=packing,
            holdout=holdout,
            workers=1,
            quiet=True,
        )
    return Path(folder)
