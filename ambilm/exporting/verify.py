"""Comparing an exported folder, as transformers loads it, with the model that it came from."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ambilm.errors import AmbilmError
from ambilm.example import NEVER, QUERY, Example, Targets
from ambilm.exporting.target import ExportTarget
from ambilm.exporting.tokenizer import framed
from ambilm.huggingface.family import AUTO_CLASSES
from ambilm.models.config import HeadConfig
from ambilm.models.heads.base import predicts_tokens
from ambilm.models.heads.kinds.tag import TAG
from ambilm.models.transformer import Transformer
from ambilm.models.weights import Weights
from ambilm.runs.stored_model import StoredModel

TOLERANCE = 1e-3
"""The largest difference allowed, as a share of the largest logit."""
_PROBE = "probe"
# With what tokenizers divide differently: digits, line breaks and contractions.
_TEXTS = ("The old dog sees 1500 birds.\n\nIt's 2024.", "It hears the river")


class Mismatch(AmbilmError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"The export failed its check with transformers {transformers.__version__}, so nothing was "
            f"written: {finding}."
        )


def check_tokenizer(folder: Path, stored: StoredModel, target: ExportTarget) -> None:
    """Raise `Mismatch` unless transformers encodes a text and a pair as training did."""
    with _quietly():
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        added, first = list(stored.spec.added_tokens), stored.tokenizer.vocabulary.size
        if added and hf_tokenizer.convert_tokens_to_ids(added) != list(range(first, first + len(added))):
            raise Mismatch(f"the tokenizer does not give {added[0]} and the rest the ids from {first} up")
        for texts in (_TEXTS[:1], _TEXTS):
            ids, types = framed(stored, target, *map(stored.tokenizer.encode, texts))
            expected = (ids.tolist(), types.tolist() if target.keeps_types else None)
            found = hf_tokenizer(*texts)
            if (found["input_ids"], found.get("token_type_ids")) != expected:
                raise Mismatch(
                    f"the tokenizer gives {dict(found)} for {texts}, not the ids and types {expected}"
                )


def check_logits(folder: Path, target: ExportTarget, weights: Weights, text: Example) -> float:
    """The largest difference on `text`, alone and padded, over all heads. One model is loaded at a time."""
    example = _with_targets(text, target)
    worst = 0.0
    for head, expected in _our_logits(target, weights, example).items():
        model = _load(folder, "sentence" if head == "sentence" else target.task)
        for padding in (0, 3) if len(text) + 3 <= target.spec.max_positions else (0,):
            found = _their_logits(model, target, example, head, padding)
            difference = (found - expected).abs().max().item()
            if not difference <= TOLERANCE * expected.abs().max().item():
                raise Mismatch(f"logits of up to {expected.abs().max():.3g} differ by {difference:.3g}")
            worst = max(worst, difference)
        model.to("meta")
    return worst


@contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' progress bars, and its reports on the tensors that are another class's."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _with_targets(text: Example, target: ExportTarget) -> Example:
    """`text` with a target wherever logits are compared.

    The token head reads every slot; in XLNet, a query slot for each of the first two tokens. A backbone with
    no head gets a pointer head, whose logits are a fixed random projection of each hidden state.
    """
    slots, spec = np.arange(len(text)), target.source
    if not spec.heads:
        return replace(text, targets={_PROBE: Targets.of(slots[None], [0])})
    if spec.query_stream and predicts_tokens(spec):
        order = np.maximum(2 - slots, 0)
        return Example.of(
            np.append(text.tokens, [QUERY, QUERY]),
            {"token": Targets.of(len(text) + slots[:2], [0, 0])},
            reveal=np.append(order, [NEVER, NEVER]),
            horizon=np.append(order, order[:2] - 1),
            positions=np.append(slots, slots[:2]),
            types=np.append(text.types, text.types[:2]),
        )
    pooled = slots[:1] if target.family.pools == "first" else slots[-1:]
    read = {head: slots if head in ("token", TAG) else pooled for head in spec.heads}
    return replace(text, targets={head: Targets.of(at, np.zeros_like(at)) for head, at in read.items()})


def _probe(width: int) -> Tensor:
    return torch.randn(1, width, generator=torch.Generator().manual_seed(0)).div_(width**0.5)


def _our_logits(target: ExportTarget, weights: Weights, example: Example) -> dict[str, Tensor]:
    spec = target.source
    if not spec.heads:
        spec = spec.model_copy(update={"heads": {_PROBE: HeadConfig(kind="pointer")}})
        weights = ChainMap({f"heads.{_PROBE}.output.weight": _probe(spec.config.width)}, weights)  # type: ignore[arg-type]
    model = Transformer.whole(spec, weights)
    logits = model.logits(example)
    model.to("meta")  # frees its memory now, whatever still refers to it
    return logits


def _load(folder: Path, task: str) -> Any:
    auto = getattr(transformers, AUTO_CLASSES[task])
    with _quietly():
        model, report = auto.from_pretrained(folder, trust_remote_code=False, output_loading_info=True)
    # A bare BERT always has a pooler, which its hidden states do not pass through.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise Mismatch(f"{type(model).__name__} found no weights for {', '.join(missing)}")
    return model


@torch.no_grad()
def _their_logits(model: Any, target: ExportTarget, example: Example, head: str, padding: int) -> Tensor:
    """transformers' logits, [targets, choices], for the example with `padding` masked-out slots added."""
    length, queries = example.inputs, example.tokens == QUERY
    before = padding if target.family.pools == "last" else 0
    sides = (before, padding - before)
    columns = {"input_ids": example.tokens, "attention_mask": np.ones_like(example.tokens)}
    if target.keeps_types:
        columns["token_type_ids"] = example.types
    inputs = {name: pad(torch.tensor(values[:length]), sides)[None] for name, values in columns.items()}
    if queries.any():
        hidden = torch.tensor(example.reveal[:length] >= example.reveal[:length, None].clip(min=1))
        inputs["perm_mask"] = pad(hidden.float(), (*sides, *sides))[None]
        at = torch.tensor(example.positions[queries]) + before
        inputs["target_mapping"] = one_hot(at, length + padding).float()[None]

    found: Tensor = model(**inputs)[0][0]
    if head == _PROBE:
        return _probe(found.shape[1]) @ found[before : before + length].T
    if head == TAG:
        return found[before : before + length]
    if head != "token":
        return found[None]
    return (found if queries.any() else found[before : before + length])[:, : target.spec.output_size]
