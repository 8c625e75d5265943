"""Fine-tune a tagger with transformers' Trainer, under the settings of `ambilm finetune --task tagging`.

    python benchmarks/tagging_reference.py MODEL TRAIN DEV TEST --lr 5e-5 --batch 16 --epochs 2

It uses nothing of ambilm's, and seqeval scores it. It needs the `dev` extra.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import transformers
from seqeval.metrics import f1_score

_IGNORED = -100


def read_conll(path: Path) -> list[list[list[str]]]:
    """[sentences, words, cells]"""
    lines = (line.rstrip().split("\t") for line in path.read_text(encoding="utf-8").split("\n"))
    return [list(rows) for filled, rows in itertools.groupby(lines, any) if filled]


def encode(sentence: list[list[str]], tokenizer: Any, names: list[str]) -> dict[str, Any]:
    """A word's tag goes to its first token."""
    inputs = tokenizer([cells[0] for cells in sentence], is_split_into_words=True)
    pairs = itertools.pairwise([None, *inputs.word_ids()])
    labels = [
        _IGNORED if word in (None, before) else names.index(sentence[word][-1]) for before, word in pairs
    ]
    return {**inputs, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("scored", type=Path, nargs="+")
    for flag, default in (("--lr", 5e-5), ("--batch", 16), ("--epochs", 2), ("--seed", 0)):
        parser.add_argument(flag, type=type(default), default=default)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()

    transformers.set_seed(options.seed)
    train, tokenizer = read_conll(options.train), transformers.AutoTokenizer.from_pretrained(options.model)
    names = sorted({cells[-1] for sentence in train for cells in sentence})
    model = transformers.AutoModelForTokenClassification.from_pretrained(options.model, num_labels=len(names))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            learning_rate=options.lr,
            per_device_train_batch_size=options.batch,
            num_train_epochs=options.epochs,
            warmup_steps=0.06,
            weight_decay=0.1,
            adam_beta2=0.98,
            adam_epsilon=1e-6,
            bf16=options.bf16,
            use_cpu=not transformers.utils.is_torch_cuda_available(),
            seed=options.seed,
            save_strategy="no",
            report_to="none",
        )
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
        trainer = transformers.Trainer(
            model, arguments, collator, [encode(s, tokenizer, names) for s in train]
        )
        trainer.train()
        for path in options.scored:
            logits, labels, _ = trainer.predict([encode(s, tokenizer, names) for s in read_conll(path)])
            right, given = (
                [[names[tag] for tag in row[own != _IGNORED]] for row, own in zip(rows, labels, strict=True)]
                for rows in (labels, logits.argmax(2))
            )
            print(f"{path}: F1 {f1_score(right, given):.4f}")


if __name__ == "__main__":
    main()
