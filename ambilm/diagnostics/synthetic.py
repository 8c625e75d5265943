"""A corpus of random words, for measuring speed and memory with neither data nor a network."""

import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from ambilm.pipelines.prepare.preparation import prepare
from ambilm.pipelines.tokenizer import Tokenizer

_DOCUMENTS = 1000  # about 500 rows, which a run goes through as often as it needs


def synthetic_corpus(out: Path, seq_len: int, vocab_size: int) -> None:
    """Words follow Zipf's law, and documents average half a row, so that rows are packed as real ones are."""
    special = ["<unk>", "</s>", "<mask>"]
    words = [f"w{index}" for index in range(vocab_size - len(special))]
    ids = {word: index for index, word in enumerate(special + words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=special[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()

    rng, weights = np.random.default_rng(0), 1 / np.arange(1, len(words) + 1)
    ends = np.cumsum(rng.geometric(2 / seq_len, _DOCUMENTS))
    drawn = rng.choice(words, ends[-1], p=weights / weights.sum())
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "words.jsonl")
        file.write_text("".join(f'{{"text": "{" ".join(each)}"}}\n' for each in np.split(drawn, ends[:-1])))
        prepare(file, out, tokenizer=Tokenizer(backend), seq_len=seq_len, holdout=0, workers=1, quiet=True)
