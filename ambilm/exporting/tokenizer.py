"""The exported tokenizer, and the ids of special tokens that an export's configs give."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from ambilm.example import Ints
from ambilm.exporting.target import ExportTarget
from ambilm.pipelines.tokenizer_files import FILES
from ambilm.runs.stored_model import StoredModel


def framed(stored: StoredModel, target: ExportTarget, *texts: Sequence[int] | Ints) -> tuple[Ints, Ints]:
    """The ids and types of a text or a pair, with the special tokens that the model is used to."""
    ids, types, _ = target.abilities.framing.lay_out(stored.tokenizer.vocabulary, *texts)
    if stored.foreign and target.causal and len(texts) == 1:  # ambilm has never trained it
        ids = np.concatenate([np.array(stored.tokenizer.leading_tokens(), np.int64), texts[0]])
        return ids, np.zeros_like(ids)
    imported = stored.spec.imported
    return imported.with_own_start(ids, np.arange(len(ids))) if imported else ids, types


def write_tokenizer(folder: Path, stored: StoredModel, target: ExportTarget) -> None:
    stored.tokenizer.save(folder)
    backend_file, config_file = (folder / name for name in FILES)
    backend = tokenizers.Tokenizer.from_file(str(backend_file))
    backend.add_special_tokens(
        [tokenizers.AddedToken(name, normalized=False) for name in stored.spec.added_tokens]
    )
    names = {-1: "$A", -2: "$B"}  # stand-ins for the texts
    single, pair = framed(stored, target, [-1]), framed(stored, target, [-1], [-2])

    def template(ids: Ints, types: Ints) -> list[str]:
        pieces = zip(ids.tolist(), types.tolist(), strict=True)
        return [f"{names.get(id) or backend.id_to_token(id)}:{type}" for id, type in pieces]

    specials = sorted({*single[0].tolist(), *pair[0].tolist()} - names.keys())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template(*single), template(*pair), [(backend.id_to_token(id), id) for id in specials]
    )
    backend_file.write_text(serialised := backend.to_str(), encoding="utf-8")

    # GPT-2 would take segment types for token ids, and XLNet classifies from the last slot, padding or not.
    types = ["token_type_ids"] if target.keeps_types else []
    config = json.loads(config_file.read_bytes()) | {
        "model_input_names": ["input_ids", *types, "attention_mask"],
        "model_max_length": target.spec.max_positions,
        "padding_side": "left" if target.family.pools == "last" else "right",
    }
    if stored.spec.added_tokens:
        config["ambilm"]["added_tokens"] = stored.spec.added_tokens
    config_file.write_text(json.dumps(_gpt2_class(json.loads(serialised), config), indent=2) + "\n")


def token_ids(stored: StoredModel, target: ExportTarget) -> dict[str, Any]:
    """For config.json and generation_config.json. An imported model keeps its own."""
    end, imported = stored.tokenizer.vocabulary.end, stored.spec.imported
    start = imported.start_token if imported and imported.start_token is not None else end
    ours: dict[str, Any] = {"bos_token_id": start, "eos_token_id": end, "pad_token_id": stored.tokenizer.pad}
    own = dict(imported.token_ids) if imported else {}
    if not stored.foreign:  # training has taught it ambilm's start and end
        own.pop("bos_token_id", None)
        own["eos_token_id"] = with_end(own.get("eos_token_id"), end)
    return ours | own


def with_end(ids: int | list[int] | None, end: int) -> int | list[int]:
    listed = [] if ids is None else [ids] if isinstance(ids, int) else ids
    return end if set(listed) <= {end} else list(dict.fromkeys([*listed, end]))


def _gpt2_class(spec: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Name GPT-2's class if it rebuilds this very tokenizer. The generic class ignores `add_prefix_space`."""
    model, split = spec["model"], spec["pre_tokenizer"] or {}
    extras = (
        "dropout",
        "unk_token",
        "continuing_subword_prefix",
        "end_of_word_suffix",
        "byte_fallback",
        "ignore_merges",
    )
    plain = model["type"] == "BPE" and not spec["normalizer"] and not any(map(model.get, extras))
    if not (plain and split.get("type") == "ByteLevel" and split.get("use_regex", True)):
        return config
    own = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": split["add_prefix_space"]}
    return {"unk_token": None} | config | own
