"""The README.md of an exported model: what it is, how to prompt it and what it lacks."""

from ambilm import __version__
from ambilm.exporting.target import ExportTarget
from ambilm.huggingface.family import AUTO_CLASSES
from ambilm.models.parameters import count_parameters
from ambilm.objectives import Objective
from ambilm.objectives.abilities import Abilities
from ambilm.runs.stored_model import StoredModel
from ambilm.settings import dump_yaml

_LOAD = """\
import torch
from transformers import {auto}, AutoTokenizer

path = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(path)
model = {auto}.from_pretrained(path)"""

_GENERATE = """\
inputs = tokenizer("The old dog", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0]))"""

_READ = """\
inputs = tokenizer("The old dog sees a bird.", return_tensors="pt")
print(model(**inputs).{field})"""

_FILL = """\
inputs = tokenizer(f"The old {{tokenizer.mask_token}} sees a bird.", return_tensors="pt")
masked = inputs["input_ids"][0] == tokenizer.mask_token_id
{}
print(tokenizer.decode(logits.argmax(-1)))"""

_FILLING = {
    "in_place": ("A mask is predicted where it stands.", "logits = model(**inputs).logits[0, masked]"),
    "previous": (
        "The slot before a mask predicts it, so the `fill-mask` pipeline reads the wrong one.",
        "logits = model(**inputs).logits[0, masked.roll(-1)]",
    ),
    "moved": (
        "Masks move to the end of the text and keep their position ids. Pass the attention mask as well: "
        "without one, transformers may take a jump in the position ids for the start of another text.",
        """\
order = masked.int().argsort(stable=True)
moved = {name: values[:, order] for name, values in inputs.items()}
logits = model(**moved, position_ids=order[None]).logits[0, masked[order]]""",
    ),
    "query": (
        "The query stream predicts a hidden token. The mask only marks its place, and nothing sees it.",
        """\
special = torch.isin(inputs["input_ids"][0], torch.tensor(tokenizer.all_special_ids))
perm_mask = special.float().expand(1, len(special), -1)
target_mapping = torch.eye(len(masked))[None, masked]
logits = model(**inputs, perm_mask=perm_mask, target_mapping=target_mapping).logits[0]""",
    ),
}


def model_card(
    name: str,
    stored: StoredModel,
    objective: Objective,
    abilities: Abilities,
    target: ExportTarget,
    difference: float,
) -> str:
    config, tuned = target.source.config, stored.finetuned
    front = {"library_name": "transformers", "tags": ["ambilm", objective.name]}
    if pipeline := _pipeline(abilities, target):
        front["pipeline_tag"] = pipeline
    facts = {
        "Class": f"`{target.architecture}`",
        "Attention": abilities.attention,
        "Parameters": f"{count_parameters(target.source):,}",
        "Layers, width, heads": f"{config.layers}, {config.width}, {config.heads}",
        "Longest text": f"{config.max_positions:,} tokens",
        "Vocabulary": f"{target.spec.vocab_size:,}",
        **({"Fine-tuned for": f"`{tuned['setup']['task']}`"} if tuned else {}),
        **({"Training step": f"{stored.checkpoint.step:,}"} if stored.checkpoint else {}),
        "Largest difference from ambilm's logits at export": f"{difference:.1e}",
    }
    parts = [
        f"---\n{dump_yaml(front)}---",
        f"# {name}",
        f"A language model with the `{objective.name}` objective, exported by ambilm {__version__}. "
        "It needs only transformers.",
        "| | |\n|---|---|\n" + "\n".join(f"| {key} | {value} |" for key, value in facts.items()),
        "## Use",
        "The tokenizer adds the special tokens that the model expects around a text.",
        _code(_LOAD.format(auto=AUTO_CLASSES[target.task])),
        *_uses(abilities, target),
        *_section("Left out", left_out(abilities, target)),
        *_section("Notes", _notes(target)),
        "## Objective",
        _code(dump_yaml(objective.model_dump(mode="json", by_alias=True)).rstrip(), "yaml"),
    ]
    return "\n\n".join(parts) + "\n"


def left_out(abilities: Abilities, target: ExportTarget) -> tuple[str, ...]:
    """What the model can do in ambilm and not once exported."""
    causal, lost = target.usage.causal, []
    if target.spec.predicts_tokens:
        if abilities.prefix or (abilities.filling and abilities.filling.attention == "prefix"):
            lost.append(f"Attention with a bidirectional prefix: all attention is {abilities.attention}.")
        if not causal and (abilities.left_to_right or abilities.append_mask):
            lost.append("Reading and generating left to right: all attention is bidirectional.")
        if abilities.filling and not _filling(abilities):
            lost.append("Filling in masks, which was learnt under another attention or framing.")
    return (*target.left_out, *lost)


def _filling(abilities: Abilities) -> str | None:
    """How the exported model fills a mask, if it can."""
    filling = abilities.filling
    if not filling or filling.framing != abilities.framing:
        return None
    if filling.attention not in (abilities.attention, "prefix"):
        return None
    # When every slot sees every other, only position ids give an order, so moving a mask changes nothing.
    unordered = filling.method == "moved" and abilities.attention == "bidirectional"
    return "in_place" if unordered else filling.method


def _pipeline(abilities: Abilities, target: ExportTarget) -> str | None:
    if target.task == "causal" and target.usage.causal and abilities.left_to_right:
        return "text-generation"
    if target.task == "masked" and _filling(abilities) == "in_place":
        return "fill-mask"
    return {"class": "text-classification", "backbone": "feature-extraction"}.get(target.task)


def _uses(abilities: Abilities, target: ExportTarget) -> list[str]:
    if not target.spec.predicts_tokens:
        return [_code(_READ.format(field="logits" if target.task == "class" else "last_hidden_state"))]
    parts = []
    if target.usage.causal and abilities.left_to_right:
        parts += ["To continue a text:", _code(_GENERATE)]
    elif target.task == "causal":
        parts.append(
            "Despite its class, the model does not predict the next token, so do not call `generate`."
        )
    if method := _filling(abilities):
        explanation, code = _FILLING[method]
        parts += [explanation, _code(_FILL.format(code))]
    return parts


def _notes(target: ExportTarget) -> list[str]:
    ours, spec, notes = target.source.config, target.spec, []
    if "is_causal" in target.config():
        notes.append(
            "The config sets `is_causal` to false. Software that ignores this key, such as transformers 4, "
            "attends causally and gives wrong results without an error."
        )
    if target.idle_transform:
        notes.append(
            "The model has no dense layer in its head, so the class's is set to pass on its input. Word "
            "logits are less exact than usual in bf16: use fp32 for them. Hidden states are not affected."
        )
    if ours.positions == "sinusoidal":
        notes.append("Sinusoidal positions are stored as a table, and word embeddings times √width.")
        if spec.config.tied_output and spec.predicts_tokens and not spec.config.head_transform:
            notes.append("The last hidden states are divided by √width, so that the output can stay tied.")
    if spec.output_size < spec.vocab_size and spec.predicts_tokens:
        notes.append(
            f"Ids from {spec.output_size:,} up were added to the vocabulary and are never targets. "
            "Leave their logits out to get ambilm's probabilities exactly."
        )
    return notes


def _section(title: str, items: tuple[str, ...] | list[str]) -> list[str]:
    return [f"## {title}", "\n".join(f"- {item}" for item in items)] if items else []


def _code(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"
