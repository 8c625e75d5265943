"""The held-out loss of `tiny`'s recipe on the characters of Tiny Shakespeare, at nanoGPT's CPU shape.

    python benchmarks/shakespeare.py --text input.txt

The text is char-rnn's data/tinyshakespeare/input.txt. As in nanoGPT, its last tenth is held out, the model
has 4 layers of width 128 with 4 heads, and a step is 12 rows of 64. The loss is in nats a character, over all
of the held-out text, in windows that do not overlap.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

import ambilm
from ambilm.runs.presets import parse_overrides

SEQ_LEN = 64
SHAPE = {
    "model": {"layers": 4, "width": 128, "heads": 4},
    "train": {"global_batch": 12, "validate_rows": 0, "precision": "fp32"},
    "data": {"workers": 0},
    "tracking": {"enabled": False},
}


def prepare_characters(text: str, folder: Path) -> None:
    """Write the corpus `data` and the file `held-out.txt` into the folder."""
    cut = int(0.9 * len(text))
    (folder / "train.txt").write_text(text[:cut])
    (folder / "held-out.txt").write_text(text[cut:])

    vocabulary = {character: index for index, character in enumerate(sorted(set(text)))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    ambilm.prepare(
        folder / "train.txt",
        folder / "data",
        tokenizer=folder / "tokenizer.json",
        seq_len=SEQ_LEN,
        holdout=0,
        packing="stream",
        workers=1,
        quiet=True,
    )


def held_out_loss(folder: Path, overrides: dict[str, Any]) -> float:
    config = ambilm.load_config("tiny", SHAPE, "nxtuni", data=folder / "data", overrides=overrides)
    window = SEQ_LEN - 3  # the characters in a row, beside its special tokens
    scoring = ambilm.PerplexityConfig(data=str(folder / "held-out.txt"), window=window, stride=window)
    with tempfile.TemporaryDirectory() as out:
        ambilm.train(config, out)
        return float(ambilm.evaluate(out, scoring)["metrics"]["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="assignments")
    arguments = parser.parse_args()

    print("| Seed | Steps | Held-out loss | CPU-seconds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare_characters(arguments.text.read_text(), folder)
        for seed in arguments.seeds:
            overrides = {"train.steps": arguments.steps, "train.seed": seed}
            began = time.process_time()
            loss = held_out_loss(folder, overrides | parse_overrides(arguments.assignments))
            print(
                f"| {seed} | {arguments.steps} | {loss:.3f} | {time.process_time() - began:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
