"""A stock checkpoint as one of ambilm's models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ambilm.errors import UserError
from ambilm.models.config import PRETRAINING_HEADS, HeadConfig, ModelSpec
from ambilm.models.huggingface.bert import BERT, MegatronBERT, RoBERTa
from ambilm.models.huggingface.family import Family, Json, Link, Unsupported
from ambilm.models.huggingface.files import CONFIG, Files
from ambilm.models.huggingface.gpt2 import GPT2
from ambilm.models.huggingface.llama import EuroBERT, Llama
from ambilm.models.huggingface.xlnet import XLNet
from ambilm.models.inventory import inventory
from ambilm.progress import say
from ambilm.settings import require_format

if TYPE_CHECKING:
    from torch import Tensor

    from ambilm.models.weights import Weights

FORMAT = 1
"""The version of the `ambilm` section that an exported config.json has."""

_FAMILIES = {each.model_type: each() for each in (GPT2, BERT, RoBERTa, MegatronBERT, XLNet, Llama, EuroBERT)}
_CLASSIFIER = "classifier"
_BUFFERS = re.compile(r"(\.attn\.(masked_)?bias|position_ids|token_type_ids|inv_freq)$")


@dataclass(frozen=True)
class Pretrained:
    spec: ModelSpec
    objective: Mapping[str, Any]
    """How it was pre-trained, as `objective_from` takes it."""
    _family: Family
    _files: Files
    _stored: Mapping[str, str]
    """Each tensor's name in the files, by its `_plain` name."""

    def weights(self) -> "Weights":
        """Every parameter of `spec` in fp32, each read when it is asked for."""
        from ambilm.models.huggingface.tensors import join
        from ambilm.models.weights import LazyWeights

        links, entries = self._family.links(self.spec), inventory(self.spec)

        def fetch(name: str) -> "Tensor":
            parts = [self._files.read(source) for source in self._sources(links[name]) if source]
            try:
                tensor = join(links[name], parts, self.spec.config)
            except (RuntimeError, IndexError):
                tensor = None
            if tensor is None or tensor.shape != entries[name].shape:
                raise UserError(
                    f"{links[name].theirs[0]} of {self._files.name} has the shape {tuple(parts[0].shape)}, "
                    f"which does not fit its {CONFIG}."
                )
            return tensor

        output = self._find(self._family.output)
        if (
            self.spec.config.tied_output
            and output
            and not self._files.read(output).equal(fetch("words.weight"))
        ):
            raise UserError(
                f"The {CONFIG} of {self._files.name} ties {output} to the word embeddings, but the two differ. "
                "Set tie_word_embeddings to false in it."
            )
        for caveat in self._caveats(links):
            say(f"warning: {self._files.name} {caveat}.")
        return LazyWeights(links, fetch)

    def _caveats(self, links: Mapping[str, Link]) -> list[str]:
        expected = ["token", "sentence"] if self.objective.get("sentence_task") else ["token"]
        caveats = [
            f"has no {head} head. Training with one starts it from random weights"
            for head in expected
            if head not in self.spec.heads
        ]
        names = [self._family.output, *(n for link in links.values() for n in (*link.theirs, link.twin) if n)]
        unused = set(self._stored.values()) - set(map(self._find, names))
        if modules := sorted({name.rpartition(".")[0] for name in unused if not _BUFFERS.search(name)}):
            caveats.append(f"has weights that ambilm does not use: {_some(modules)}")
        return caveats

    def _find(self, name: str) -> str | None:
        return self._stored.get(_plain(name, self._family))

    def _sources(self, link: Link) -> list[str | None]:
        return [self._find(name) or self._find(link.twin or name) for name in link.theirs]


def open_pretrained(name_or_folder: str | Path) -> Pretrained:
    """Read a model's config and the names of its tensors. No code of the model's own is ever run."""
    files = Files(str(name_or_folder))
    values = files.config()
    family = _FAMILIES.get(str(values.get("model_type")))
    if family is None:
        raise UserError(
            f"{files.name} has the model_type '{values.get('model_type')}'. "
            f"ambilm imports {', '.join(_FAMILIES)}."
        )
    try:
        spec, objective = _read_config(family, values, files.name)
        classifier = _classifier(values) if family.pools else {}
    except Unsupported as error:
        raise UserError(f"Cannot import {files.name}: {error}.") from None
    except (TypeError, AttributeError, KeyError) as error:
        raise UserError(f"The {CONFIG} of {files.name} is malformed: {error!r}.") from None

    stored = {_plain(name, family): name for name in files.tensors}
    backbone = Pretrained(spec, objective, family, files, stored)
    heads = {}
    for name, head in (
        {each: PRETRAINING_HEADS[each] for each in ("token", "sentence")} | classifier
    ).items():
        links = list(family.head(name, spec.config))
        if name == "token" and not spec.config.tied_output:
            links.append(Link("output.weight", (family.output,)))
        # A pooler is saved with the backbone, and is no sign of a head. Any other tensor is.
        signs = [link for link in links if ".pooler." not in link.ours]
        if any(all(backbone._sources(link)) for link in signs) or (name == "token" and not links):
            heads[name] = head

    spec = spec.model_copy(update={"heads": heads})
    missing = [link.theirs[0] for link in family.links(spec).values() if not all(backbone._sources(link))]
    if missing:
        raise UserError(f"{files.name} lacks weights that its {CONFIG} calls for: {_some(missing)}.")
    return Pretrained(spec, objective, family, files, stored)


def _read_config(family: Family, values: Json, name: str) -> tuple[ModelSpec, Json]:
    """The backbone and the objective. Only ambilm's own exports may depart from their family's attention."""
    ours = values.get("ambilm")
    usual = {} if ours else {"is_causal": "masked" not in family.classes, "is_decoder": False}
    for key, value in ({"auto_map": None, "quantization_config": None, "pruned_heads": None} | usual).items():
        if (values.get(key, value) or None) != (value or None):
            raise Unsupported(key, values[key])
    if ours:
        require_format(ours.get("format"), FORMAT, f"The {CONFIG} of {name}")
    fields, size = family.read_config(values), values.get("vocab_size", family.vocab_size)
    spec = ModelSpec.parse(
        {
            "config": fields,
            "vocab_size": size,
            "output_size": ours["output_size"] if ours else size,
            "heads": {},
            "query_stream": fields["positions"] == "relative",
        },
        f"the {CONFIG} of {name}",
    )
    return spec, dict(ours["objective"] if ours else family.objective(spec.config))


def _classifier(values: Json) -> dict[str, HeadConfig]:
    """Token classifiers and others use the same tensor names, so the architecture has to vouch for it."""
    if not any(name.endswith("ForSequenceClassification") for name in values.get("architectures") or ()):
        return {}
    classes = len(values.get("id2label") or ()) or values.get("num_labels", 2)
    name = (values.get("ambilm") or {}).get("classifier", _CLASSIFIER)
    return {name: HeadConfig.parse({"kind": "regression" if classes == 1 else "class", "classes": classes})}


def _plain(name: str, family: Family) -> str:
    """Without the family's prefix, and with TensorFlow's names for a norm's parameters replaced."""
    name = name.removeprefix(family.prefix)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
