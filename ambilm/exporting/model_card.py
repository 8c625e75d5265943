"""The README.md of an exported model: what it is, how to prompt it and what it lacks."""

from pathlib import Path

import jinja2

from ambilm import __version__
from ambilm.exporting.target import ExportTarget
from ambilm.huggingface.family import AUTO_CLASSES
from ambilm.io.yaml import dump_yaml
from ambilm.models.parameters import count_parameters
from ambilm.runs.stored_model import StoredModel

_TEMPLATE = Path(__file__).with_name("model_card.md.jinja")


def model_card(name: str, stored: StoredModel, target: ExportTarget, difference: float) -> str:
    """`difference` is the largest that the check found between transformers' logits and ambilm's."""
    objective = stored.last_objective
    front = {"library_name": "transformers", "tags": ["ambilm", objective.name]}
    # transformers' pipeline takes a word's tag from its first token, which a causal tagger never learnt.
    at_end = stored.finetuned.get("setup", {}).get("at_end", False)
    if pooling := stored.finetuned.get("setup", {}).get("pooling"):
        front |= {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
    elif (pipeline := _pipeline(target)) and not (at_end and target.task == "tag"):
        front["pipeline_tag"] = pipeline
    jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    jinja.filters["thousands"] = "{:,}".format
    return jinja.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        front_matter=dump_yaml(front),
        name=name,
        pooling=pooling,
        version=__version__,
        stored=stored,
        target=target,
        parameters=count_parameters(target.source),
        difference=difference,
        auto_class=AUTO_CLASSES[target.task],
        generates=target.causal and target.abilities.left_to_right,
        filling=_filling(target),
        left_out=left_out(target),
        notes=_notes(target, at_end),
        objective=objective.name,
        objective_yaml=dump_yaml(objective.model_dump(mode="json", by_alias=True)),
    )


def left_out(target: ExportTarget) -> tuple[str, ...]:
    """What the model can do in ambilm and not once exported."""
    abilities, lost = target.abilities, []
    if target.predicts_tokens:
        if abilities.prefix or (abilities.filling and abilities.filling.attention == "prefix"):
            lost.append(f"Attention with a bidirectional prefix: all attention is {abilities.attention}.")
        if not target.causal and (abilities.left_to_right or abilities.append_mask):
            lost.append("Reading and generating left to right: all attention is bidirectional.")
        if abilities.gap and abilities.gap.bidirectional:
            lost.append(
                f"Filling a gap after a bidirectional prompt: all attention is {abilities.attention}."
            )
        if abilities.filling and not _filling(target):
            lost.append("Filling in masks, which was learnt under another attention or framing.")
    return (*target.left_out, *lost)


def _filling(target: ExportTarget) -> str | None:
    """How the exported model fills a mask, if it can."""
    abilities, filling = target.abilities, target.abilities.filling
    if not filling or filling.framing != abilities.framing:
        return None
    if filling.attention not in (abilities.attention, "prefix"):
        return None
    # When every slot sees every other, only position ids give an order, so moving a mask changes nothing.
    unordered = filling.method == "moved" and abilities.attention == "bidirectional"
    if filling.method == "moved" and not unordered and target.spec.config.window:
        return None  # transformers counts a window in slots, so a moved mask would not see its neighbours
    return "in_place" if unordered else filling.method


def _pipeline(target: ExportTarget) -> str | None:
    """The transformers pipeline that gives right results with the model, if there is one."""
    if target.task == "causal" and target.causal and target.abilities.left_to_right:
        return "text-generation"
    if target.task == "masked" and _filling(target) == "in_place":
        return "fill-mask"
    by_task = {
        "class": "text-classification",
        "tag": "token-classification",
        "backbone": "feature-extraction",
    }
    return by_task.get(target.task)


def _notes(target: ExportTarget, at_end: bool) -> list[str]:
    ours, spec, notes = target.source.config, target.spec, []
    if "is_causal" in target.config():
        notes.append(
            "The config sets `is_causal` to false. Software that ignores this key, such as transformers 4, "
            "attends causally and gives wrong results without an error."
        )
    if (gap := target.abilities.gap) and not gap.bidirectional and target.causal:
        texts = {"before": "BEFORE", "after": "AFTER", "end": ""}
        prompt = "".join(texts.get(part, part) for part in gap.parts)
        notes.append(
            f"To fill the gap between two texts, prompt it with `{prompt}`, and stop at `{gap.stop}`."
        )
    if target.task == "tag":
        token = "last" if at_end else "first"
        notes.append(
            f"A word's tag is that of its {token} token. Give the tokenizer the words joined by spaces: with "
            "`is_split_into_words`, a byte-level tokenizer would leave the spaces out."
        )
    if target.identity_transform:
        notes.append(
            "The model has no dense layer in its head, so the class's is set to pass on its input. Word "
            "logits are less exact than usual in bf16: use fp32 for them. Hidden states are not affected."
        )
    if ours.positions == "sinusoidal":
        notes.append("Sinusoidal positions are stored as a table, and word embeddings times √width.")
        if spec.config.tied_output and target.predicts_tokens and not spec.config.head_transform:
            notes.append("The last hidden states are divided by √width, so that the output can stay tied.")
    if spec.output_size < spec.vocab_size and target.predicts_tokens:
        notes.append(
            f"Ids from {spec.output_size:,} up were added to the vocabulary and are never targets. "
            "Leave their logits out to get ambilm's probabilities exactly."
        )
    return notes
