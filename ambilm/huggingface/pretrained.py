"""A Hugging Face checkpoint as one of ambilm's models."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ambilm.errors import UserError
from ambilm.huggingface.family import FAMILIES, Family, Json, Link, Unsupported
from ambilm.huggingface.files import CONFIG, Files
from ambilm.io.progress import say
from ambilm.models.config import HeadConfig, Imported, ModelConfig, ModelSpec
from ambilm.models.heads.base import pretraining_heads
from ambilm.models.heads.kinds.tag import TAG
from ambilm.models.parameters import parameter_specs
from ambilm.settings import require_format

if TYPE_CHECKING:
    from torch import Tensor

    from ambilm.models.weights import Weights

FORMAT = 1
"""The version of the `ambilm` section that an exported config.json has."""

_CLASSIFIER = "classifier"
_BUFFERS = re.compile(r"(\.attn\.(masked_)?bias|position_ids|token_type_ids|inv_freq)$")


class _StoredTensors:
    """A checkpoint's tensors, found with or without the family's prefix, or by TensorFlow's old names."""

    def __init__(self, files: Files, family: Family) -> None:
        self.files, self.family = files, family
        self._stored = {self._normalised(name): name for name in files.tensors}

    def __contains__(self, name: str | None) -> bool:
        return name is not None and self._normalised(name) in self._stored

    def missing(self, link: Link) -> list[str]:
        return [name for name in link.theirs if name not in self and link.twin not in self]

    def read(self, name: str, twin: str | None = None) -> "Tensor":
        return self.files.read(self._stored[self._normalised(name if name in self else twin or name)])

    def has_head(self, name: str, config: ModelConfig) -> bool:
        """Whether the checkpoint has any tensor of this head. Bare backbones have a pooler, so not that."""
        links = list(self.family.head_links(name, config))
        if name == "token" and not config.tied_output:
            links.append(Link("output.weight", (self.family.output,)))
        if name == "token" and not links:
            return True  # a tied output with no bias has no tensor of its own
        return any(not self.missing(link) for link in links if ".pooler." not in link.ours)

    def unused_modules(self, links: Iterable[Link]) -> list[str]:
        names = [self.family.output, *(name for link in links for name in (*link.theirs, link.twin) if name)]
        unused = self._stored.keys() - set(map(self._normalised, names))
        return sorted({name.rpartition(".")[0] for name in unused if not _BUFFERS.search(name)})

    def _normalised(self, name: str) -> str:
        name = name.removeprefix(self.family.prefix)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model whose config has been read and checked. Its weights are read on demand."""

    spec: ModelSpec
    objective: Mapping[str, Any]
    """How it was pre-trained, as `objective_from` takes it."""
    exported: Mapping[str, Any]
    """The `ambilm` section that `export` adds to a config.json. Empty for anyone else's model."""
    _source: _StoredTensors

    @property
    def files(self) -> Files:
        return self._source.files

    def imported(self, end: int, leading: Sequence[int]) -> Imported | None:
        """`end` and `leading` are its tokenizer's. None for the export of a model trained from scratch."""
        source = f"the configs of {self.files.name}"
        if self.exported:
            return Imported.parse(values, source) if (values := self.exported.get("imported")) else None
        config, causal = self.files.config(), "masked" not in self._source.family.classes
        causal &= self.spec.config.positions != "relative"
        if causal and len(leading) > 1:
            say(f"warning: {self.files.name} has {len(leading)} start tokens. Training uses the first.")
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        values = {
            "end_token": end,
            "start_token": leading[0] if causal and leading and leading[0] != end else None,
            "token_ids": {key: config[key] for key in keys if config.get(key) not in (None, -1)},
            "generation": self.files.generation_config(),
            "family": self._source.family.model_type,
        }
        return Imported.parse(values, source)

    def weights(self, heads_matter: bool = True) -> "Weights":
        """Every parameter of `spec` in fp32, each read when it is asked for."""
        from ambilm.huggingface.tensors import join
        from ambilm.models.weights import LazyWeights

        source, config, model = self._source, self.spec.config, self._source.files.name
        links, specs = source.family.links(self.spec), parameter_specs(self.spec)
        output = source.family.output

        def fetch(name: str) -> "Tensor":
            link = links[name]
            parts = [source.read(theirs, link.twin) for theirs in link.theirs]
            with suppress(RuntimeError, IndexError):  # torch's complaints about shapes
                if (tensor := join(link, parts, config)).shape == specs[name].shape:
                    return tensor
            shapes = ", ".join(str(tuple(part.shape)) for part in parts)
            raise UserError(f"{link.theirs[0]} of {model} does not fit its {CONFIG}: found {shapes}.")

        if config.tied_output and output in source and not source.read(output).equal(fetch("words.weight")):
            raise UserError(
                f"The {CONFIG} of {model} ties {output} to the token embedding, but the two differ. "
                "Set tie_word_embeddings to false in it."
            )
        for head in ("token", "sentence") if self.objective.get("sentence_task") else ("token",):
            if heads_matter and head not in self.spec.heads:
                say(f"warning: {model} has no {head} head. Training that needs one starts it afresh.")
        if unused := [
            each for each in source.unused_modules(links.values()) if heads_matter or "pooler" not in each
        ]:
            say(f"warning: {model} has weights that ambilm does not use: {_first_few(unused)}.")
        return LazyWeights(links, fetch)


def open_pretrained(name_or_folder: str | Path) -> Pretrained:
    """Read a model's config and the names of its tensors. No code of the model's own is ever run."""
    files = Files(str(name_or_folder))
    values = files.config()
    model_type = str(values.get("model_type"))
    if model_type not in FAMILIES.built_in:
        raise UserError(
            f"{files.name} has the model_type '{model_type}'. ambilm imports {', '.join(FAMILIES.names())}."
        )
    family = FAMILIES.get(model_type)()
    try:
        spec, objective = _read_config(family, values, files.name)
        classifier = _classifier(values) if family.pools else {}
        classifier |= _tagger(values)
    except Unsupported as error:
        raise UserError(f"Cannot import {files.name}: {error}.") from None
    except (TypeError, AttributeError, KeyError) as error:
        raise UserError(f"The {CONFIG} of {files.name} is malformed: {error!r}.") from None

    source = _StoredTensors(files, family)
    candidates = {name: pretraining_heads()[name] for name in ("token", "sentence")} | classifier
    tuned_for = (values.get("ambilm") or {}).get("finetuned", {}).get("setup", {}).get("task")
    classes = values.get("architectures") or ()
    other_head = family.shares_transform and classes and not any(name.endswith("LM") for name in classes)
    if tuned_for in ("tagging", "contrastive") or other_head:  # whose tensors would pass for an LM head's
        del candidates["token"]
    heads = {name: head for name, head in candidates.items() if source.has_head(name, spec.config)}
    spec = spec.model_copy(update={"heads": heads})
    if missing := [name for link in family.links(spec).values() for name in source.missing(link)]:
        raise UserError(f"{files.name} lacks weights that its {CONFIG} calls for: {_first_few(missing)}.")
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
            "added_tokens": ours.get("added_tokens", ()) if ours else (),
            "query_stream": fields["positions"] == "relative",
        },
        f"the {CONFIG} of {name}",
    )
    return spec, dict(ours["objective"] if ours else family.objective(spec.config))


def _classifier(values: Json) -> dict[str, HeadConfig]:
    """The sequence classifier, if `architectures` names one. Other heads use the same tensor names."""
    if not any(name.endswith("ForSequenceClassification") for name in values.get("architectures") or ()):
        return {}
    classes = len(values.get("id2label") or ()) or values.get("num_labels", 2)
    name = (values.get("ambilm") or {}).get("classifier", _CLASSIFIER)
    return {name: HeadConfig.parse({"kind": "regression" if classes == 1 else "class", "classes": classes})}


def _tagger(values: Json) -> dict[str, HeadConfig]:
    """That of ambilm's own export. Anyone else's would be exported again without its tags' names."""
    is_tagger = values.get("ambilm") and values["architectures"][0].endswith("ForTokenClassification")
    return {TAG: HeadConfig(kind=TAG, classes=len(values["id2label"]))} if is_tagger else {}


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
