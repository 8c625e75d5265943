"""A stock checkpoint as one of ambilm's models."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ambilm.errors import UserError
from ambilm.huggingface.families.bert import BERT, MegatronBERT, RoBERTa
from ambilm.huggingface.families.gpt2 import GPT2
from ambilm.huggingface.families.llama import EuroBERT, Llama
from ambilm.huggingface.families.xlnet import XLNet
from ambilm.huggingface.family import Family, Json, Link, Unsupported
from ambilm.huggingface.files import CONFIG, Files
from ambilm.io.progress import say
from ambilm.models.config import PRETRAINING_HEADS, HeadConfig, ModelConfig, ModelSpec
from ambilm.models.parameters import parameter_specs
from ambilm.settings import require_format

if TYPE_CHECKING:
    from torch import Tensor

    from ambilm.models.weights import Weights

FORMAT = 1
"""The version of the `ambilm` section that an exported config.json has."""

_FAMILIES = {each.model_type: each() for each in (GPT2, BERT, RoBERTa, MegatronBERT, XLNet, Llama, EuroBERT)}
_CLASSIFIER = "classifier"
_BUFFERS = re.compile(r"(\.attn\.(masked_)?bias|position_ids|token_type_ids|inv_freq)$")


class _StoredTensors:
    """A checkpoint's tensors under their usual names, even if it has a prefix or TensorFlow's names."""

    def __init__(self, files: Files, family: Family) -> None:
        self.files, self.family = files, family
        self._stored = {self._plain(name): name for name in files.tensors}

    def __contains__(self, name: str | None) -> bool:
        return name is not None and self._plain(name) in self._stored

    def missing(self, link: Link) -> list[str]:
        return [name for name in link.theirs if name not in self and link.twin not in self]

    def read(self, name: str, twin: str | None = None) -> "Tensor":
        return self.files.read(self._stored[self._plain(name if name in self else twin or name)])

    def has_head(self, name: str, config: ModelConfig) -> bool:
        """Whether any of it is there. A pooler does not count, since bare backbones have one too."""
        links = list(self.family.head(name, config))
        if name == "token" and not config.tied_output:
            links.append(Link("output.weight", (self.family.output,)))
        if name == "token" and not links:
            return True
        return any(not self.missing(link) for link in links if ".pooler." not in link.ours)

    def unused_modules(self, links: Iterable[Link]) -> list[str]:
        names = [self.family.output, *(name for link in links for name in (*link.theirs, link.twin) if name)]
        unused = self._stored.keys() - set(map(self._plain, names))
        return sorted({name.rpartition(".")[0] for name in unused if not _BUFFERS.search(name)})

    def _plain(self, name: str) -> str:
        name = name.removeprefix(self.family.prefix)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


@dataclass(frozen=True)
class Pretrained:
    spec: ModelSpec
    objective: Mapping[str, Any]
    """How it was pre-trained, as `objective_from` takes it."""
    exported: Mapping[str, Any]
    """The `ambilm` section that `export` adds to a config.json. Empty for anyone else's model."""
    _source: _StoredTensors

    def weights(self) -> "Weights":
        """Every parameter of `spec` in fp32, each read when it is asked for."""
        from ambilm.huggingface.tensors import join
        from ambilm.models.weights import LazyWeights

        source, config, model = self._source, self.spec.config, self._source.files.name
        links, entries, output = (
            source.family.links(self.spec),
            parameter_specs(self.spec),
            source.family.output,
        )

        def fetch(name: str) -> "Tensor":
            link = links[name]
            parts = [source.read(theirs, link.twin) for theirs in link.theirs]
            with suppress(RuntimeError, IndexError):  # torch's complaints about shapes
                if (tensor := join(link, parts, config)).shape == entries[name].shape:
                    return tensor
            shapes = ", ".join(str(tuple(part.shape)) for part in parts)
            raise UserError(f"{link.theirs[0]} of {model} does not fit its {CONFIG}: found {shapes}.")

        if config.tied_output and output in source and not source.read(output).equal(fetch("words.weight")):
            raise UserError(
                f"The {CONFIG} of {model} ties {output} to the word embeddings, but the two differ. "
                "Set tie_word_embeddings to false in it."
            )
        for head in ("token", "sentence") if self.objective.get("sentence_task") else ("token",):
            if head not in self.spec.heads:
                say(f"warning: {model} has no {head} head. Training that needs one starts it afresh.")
        if unused := source.unused_modules(links.values()):
            say(f"warning: {model} has weights that ambilm does not use: {_some(unused)}.")
        return LazyWeights(links, fetch)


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

    source = _StoredTensors(files, family)
    candidates = {name: PRETRAINING_HEADS[name] for name in ("token", "sentence")} | classifier
    heads = {name: head for name, head in candidates.items() if source.has_head(name, spec.config)}
    spec = spec.model_copy(update={"heads": heads})
    if missing := [name for link in family.links(spec).values() for name in source.missing(link)]:
        raise UserError(f"{files.name} lacks weights that its {CONFIG} calls for: {_some(missing)}.")
    if not all(source.missing(link) for link in family.layer(spec.config, "next", spec.config.layers)):
        raise UserError(f"{files.name} has more layers than the {spec.config.layers} in its {CONFIG}.")
    return Pretrained(spec, objective, values.get("ambilm") or {}, source)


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
