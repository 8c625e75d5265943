"""An exported tokenizer, which puts the same special tokens and types around a text as training did."""

import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import transformers

from ambilm.exporting.target import ExportTarget
from ambilm.exporting.verify import Mismatch, quietly
from ambilm.objectives.abilities import Framing
from ambilm.pipelines.tokenizer import FILES, Tokenizer

_TEXTS = ("The old dog sees a bird.", "It hears the river")


def write_tokenizer(folder: Path, tokenizer: Tokenizer, framing: Framing, target: ExportTarget) -> None:
    tokenizer.save(folder)
    backend_file, config_file = (folder / name for name in FILES)
    backend = tokenizers.Tokenizer.from_file(str(backend_file))
    first, second = -1, -2  # stand-ins for the texts

    def template(*texts: Sequence[int]) -> list[str]:
        ids, types, _ = framing.lay_out(tokenizer.vocabulary, *texts)
        names = {first: "$A", second: "$B"}
        pieces = zip(ids.tolist(), types.tolist(), strict=True)
        return [f"{names.get(id) or backend.id_to_token(id)}:{type}" for id, type in pieces]

    specials = {tokenizer.vocabulary.end, tokenizer.vocabulary.cls, tokenizer.vocabulary.sep}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template([first]),
        pair=template([first], [second]),
        special_tokens=[(backend.id_to_token(id), id) for id in sorted(specials)],
    )
    backend_file.write_text(backend.to_str(), encoding="utf-8")

    # GPT-2 would take segment types for token ids, and XLNet classifies from the last slot, padding or not.
    types = ["token_type_ids"] if target.keeps_types else []
    config = json.loads(config_file.read_bytes()) | {
        "model_input_names": ["input_ids", *types, "attention_mask"],
        "model_max_length": target.spec.max_positions,
        "padding_side": "left" if target.family.pools == "last" else "right",
    }
    config_file.write_text(json.dumps(config, indent=2) + "\n")


def check_tokenizer(folder: Path, tokenizer: Tokenizer, framing: Framing, target: ExportTarget) -> None:
    """Raise `Mismatch` unless transformers encodes a text and a pair as training did."""
    with quietly():
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        for texts in (_TEXTS[:1], _TEXTS):
            ids, types, _ = framing.lay_out(tokenizer.vocabulary, *map(tokenizer.encode, texts))
            expected = (ids.tolist(), types.tolist() if target.keeps_types else None)
            found = hf_tokenizer(*texts)
            if (found["input_ids"], found.get("token_type_ids")) != expected:
                raise Mismatch(
                    f"the tokenizer gives {dict(found)} for {texts}, not the ids and types {expected}"
                )
