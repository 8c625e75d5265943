"""A model as a folder that transformers loads."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from ambilm import __version__
from ambilm.errors import UserError
from ambilm.example import Example
from ambilm.exporting.model_card import left_out, model_card
from ambilm.exporting.target import ExportTarget, export_target, reads_masks
from ambilm.exporting.tokenizer import framed, token_ids, with_end, write_tokenizer
from ambilm.huggingface.files import CONFIG, GENERATION_CONFIG
from ambilm.huggingface.pretrained import FORMAT
from ambilm.huggingface.sentence_files import WRITTEN, write_recipe
from ambilm.io.atomic import sync
from ambilm.models.heads.base import predicts_tokens
from ambilm.objectives.abilities import Abilities
from ambilm.runs.stored_model import StoredModel, open_model

_DRAFT = ".partial-export-"
_EXPORTED = re.compile(
    r"README\.md|(tokenizer_|generation_)?config\.json|tokenizer\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_CHECKED_TOKENS = 64
_LONGEST_CHECKED_WINDOW = 512


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    path: Path
    architecture: str
    """The transformers class."""
    attention: str
    left_out: tuple[str, ...]
    logit_difference: float
    """The largest that the check found between transformers and ambilm."""


def export(model: str | Path, out: str | Path, *, overwrite: bool = False) -> Export:
    """Write safetensors, a config, the tokenizer and a model card, and check them with transformers.

    `out` must be new or empty, or with `overwrite` an earlier export.
    """
    folder = Path(out).expanduser()
    _check_destination(folder, overwrite)
    stored = open_model(model)
    try:
        target = export_target(stored.spec, _after_tuning(stored, stored.last_objective.abilities()))
    except UserError as error:
        raise UserError(f"Cannot export {model}. {error}") from None

    from ambilm.exporting.verify import check_logits, check_tokenizer
    from ambilm.exporting.weights import write_weights

    weights = stored.weights()
    with _draft(folder) as draft:
        (draft / CONFIG).write_text(json.dumps(_config(stored, target), indent=2) + "\n")
        if generation := _generation_config(stored, target):
            (draft / GENERATION_CONFIG).write_text(json.dumps(generation, indent=2) + "\n")
        if stored.finetuned.get("setup", {}).get("pooling"):
            write_recipe(draft, stored.recipe(), target.spec.config.width)
        write_tokenizer(draft, stored, target)
        check_tokenizer(draft, stored, target)
        write_weights(draft, target, weights)
        difference = check_logits(draft, target, weights, _sample(stored, target))
        card = model_card(folder.resolve().name, stored, target, difference)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return Export(folder, target.architecture, target.abilities.attention, left_out(target), difference)


def _after_tuning(stored: StoredModel, abilities: Abilities) -> Abilities:
    """The pre-training objective's `abilities`, as fine-tuning left them if the model was fine-tuned.

    Fine-tuning chooses its own attention, and may add a token to read the result from.
    """
    if not (tuned := stored.finetuned):
        return abilities
    attention, framing = tuned["attention"], abilities.framing
    if predicts_tokens(stored.spec):
        if attention != "causal" or not abilities.left_to_right:
            raise UserError(
                "It writes after a bidirectional source or by filling masks, which transformers' `generate` "
                "cannot do. Use `ambilm predict`, or fine-tune a causal model with causal attention."
            )
        return Abilities(framing=replace(framing, close=framing.between), left_to_right=True)
    first = framing.summary == "first" and attention == "bidirectional"
    return Abilities(attention, replace(framing.closed(), summary="first" if first else "last"))


def _config(stored: StoredModel, target: ExportTarget) -> dict[str, Any]:
    """config.json. Its `ambilm` section lets ambilm read the export back with its objective."""
    vocabulary, spec = stored.tokenizer.vocabulary, target.spec
    ours: dict[str, Any] = {
        "format": FORMAT,
        "version": __version__,
        "objective": stored.last_objective.model_dump(mode="json", by_alias=True),
        "output_size": spec.output_size,
        "seq_len": stored.seq_len,
    }
    if tuned := stored.finetuned:
        ours["finetuned"] = dict(tuned)
    if spec.added_tokens:
        ours["added_tokens"] = spec.added_tokens
    if stored.spec.imported:
        ours["imported"] = stored.spec.imported.model_dump()
    values = {**target.config(), **token_ids(stored, target), "dtype": "float32", "ambilm": ours}
    values |= {f"{role}_token_id": getattr(vocabulary, role) for role in target.family.token_roles}
    if target.task in ("class", "tag"):
        ours["classifier"], head = next(iter(spec.heads.items()))
        labels = tuned.get("setup", {}).get("labels") or [f"LABEL_{index}" for index in range(head.classes)]
        values["id2label"] = dict(enumerate(labels))
        values["label2id"] = {label: index for index, label in enumerate(labels)}
    return values


def _generation_config(stored: StoredModel, target: ExportTarget) -> dict[str, Any] | None:
    """An imported model's own, with any token that training has given another role."""
    if not (stored.spec.imported and (values := stored.spec.imported.generation) and target.task == "causal"):
        return None
    if stored.foreign:
        return values
    ends = with_end(sorted(stored.spec.imported.stop_tokens), stored.tokenizer.vocabulary.end)
    return values | {"bos_token_id": token_ids(stored, target)["bos_token_id"], "eos_token_id": ends}


def _sample(stored: StoredModel, target: ExportTarget) -> Example:
    """The input of the check: random tokens and a mask, as a pair if the export has segment types."""
    spec, vocabulary = target.spec, stored.tokenizer.vocabulary
    window = spec.config.window or 0
    wanted = _CHECKED_TOKENS + window * (window <= _LONGEST_CHECKED_WINDOW)
    count = max(min(spec.max_positions - 8, wanted), 2)
    ids = np.random.default_rng(0).integers(spec.output_size, size=count)
    if reads_masks(target.abilities):
        ids[count // 2] = vocabulary.mask
    tokens, types = framed(stored, target, *np.array_split(ids, 2 if target.keeps_types else 1))
    return Example.of(tokens, reveal=None if target.causal else 0, types=types)


def _check_destination(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a new or empty folder.")
    names = {path.name for path in folder.iterdir() if not path.name.startswith(_DRAFT)}
    if not names:
        return
    if not _is_export(folder):
        raise UserError(f"{folder} is not empty, and is not an earlier export. Choose another --out.")
    if not overwrite:
        raise UserError(f"{folder} holds an earlier export. Choose another --out, or pass --overwrite.")


def _is_export(folder: Path) -> bool:
    try:
        return "ambilm" in json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    """A temporary folder, whose files replace an earlier export's if no error is raised. Others stay."""
    made, draft = not folder.exists(), None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{_DRAFT}*"):
            shutil.rmtree(leftover)
        yield (draft := Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder)))
        for file in draft.rglob("*"):
            if file.is_file():  # safetensors writes files that only their owner can read
                shutil.copymode(draft / CONFIG, file)
            sync(file)
        # The config goes first and comes last, so that a mix of two exports is never a model.
        for file in sorted(folder.iterdir(), key=lambda file: file.name != CONFIG):
            if file.name in WRITTEN and file.is_dir():
                shutil.rmtree(file)
            elif file.name in WRITTEN or _EXPORTED.fullmatch(file.name):
                file.unlink()
        for file in sorted(draft.iterdir(), key=lambda file: file.name == CONFIG):
            file.rename(folder / file.name)
        sync(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {folder}: {error}. Make room, or choose another --out.") from error
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)
        if made and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
