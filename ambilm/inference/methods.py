"""From a model's abilities to the ways in which it can score and write text. Nothing here imports torch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from ambilm.errors import UserError
from ambilm.objectives.abilities import Abilities, Framing

if TYPE_CHECKING:
    from ambilm.runs.stored_model import StoredModel

Kind = Literal["exact", "bound", "given_length", "pseudo", "within_word"]
"""
- `exact`: the likelihood, left to right.
- `bound`: a diffusion model's lower bound on the likelihood, given the text's length.
- `given_length`: the exact likelihood of filling masks from left to right, also given the length.
- `within_word`: each token's probability given all the others but the rest of its word (Kauf and Ivanova,
  2023).
- `pseudo`: the same, but with the rest of its word in view.
"""
Purpose = Literal["text", "suffix", "answer", "sentence"]
"""What is scored: a whole text or its suffix for a perplexity, or else an answer after its question or a
sentence by itself, which are held against their rivals one by one."""
Wanted = Kind | Sequence[Kind] | None
"""One kind, several in order of preference, or None for the model's best."""
NextTokenMethod = Literal["next_token", "append_mask", "query"]
"""Where the next token is predicted: at the last token, an appended mask (UniLM), or a query (XLNet)."""

KINDS: dict[Kind, str] = {
    "exact": "an exact likelihood",
    "bound": "a bound on the likelihood",
    "given_length": "an exact likelihood conditioned on the length",
    "pseudo": "a pseudo-likelihood",
    "within_word": "a within-word pseudo-likelihood",
}
PSEUDO_KINDS = ("pseudo", "within_word")

# The kinds for each purpose, best first. The first that a model can give must show it no part of what it is
# to predict. And where rivals are compared it must draw nothing at random, as the bound does.
_PREFERRED: dict[Purpose, tuple[Kind, ...]] = {
    "text": ("exact", "bound", "given_length", "within_word", "pseudo"),
    "suffix": ("exact", "bound", "given_length", "within_word", "pseudo"),
    "answer": ("exact", "given_length", "within_word", "bound", "pseudo"),
    "sentence": ("exact", "given_length", "within_word", "bound", "pseudo"),
}


def abilities_of(model: "StoredModel", needs_token_head: bool = True) -> Abilities:
    """A checkpoint from the middle of a schedule has the abilities of its own phase."""
    if needs_token_head and "token" not in model.spec.heads:
        raise UserError("This model has no head that predicts tokens. Use the one it was fine-tuned from.")
    return model.last_objective.abilities()


def next_token_method(abilities: Abilities) -> NextTokenMethod | None:
    """How the model predicts a token from those on its left alone, if it can."""
    if abilities.left_to_right:
        return "next_token"
    if abilities.append_mask:
        return "append_mask"
    return "query" if abilities.filling and abilities.filling.method == "query" else None


def kinds(abilities: Abilities, purpose: Purpose) -> list[Kind]:
    """List the kinds of likelihood that the model can give for a purpose, best first."""
    fills = abilities.filling is not None
    is_able: dict[Kind, bool] = {
        "exact": next_token_method(abilities) is not None,
        "bound": abilities.diffusion,
        # Only diffusion learns to start from a text that is all masks.
        "given_length": abilities.diffusion or (fills and purpose in ("suffix", "answer")),
        "within_word": fills,
        "pseudo": fills,
    }
    return [kind for kind in _PREFERRED[purpose] if is_able[kind]]


def resolve_kind(abilities: Abilities, wanted: Wanted, purpose: Purpose) -> Kind | None:
    """Return the first of the `wanted` kinds that the model can give, if there is any."""
    possible = kinds(abilities, purpose)
    return next((kind for kind in _listed(wanted) or possible if kind in possible), None)


def tells_length(abilities: Abilities, kind: Kind) -> bool:
    """Tell whether a model that is scored by `kind` sees how many tokens are still to come."""
    if kind == "given_length" and abilities.filling and not abilities.diffusion:
        return abilities.filling.attention != "causal"  # under which no mask sees those after it
    return kind != "exact"


def _listed(wanted: Wanted) -> Sequence[Kind]:
    return [wanted] if isinstance(wanted, str) else wanted or []


def refuse_kind(abilities: Abilities, wanted: Wanted, purpose: Purpose) -> str | None:
    """Say why `resolve_kind` finds no kind, or return None if it finds one."""
    possible = kinds(abilities, purpose)
    if not possible:
        return (
            "This model's objective states no way to score text: neither left to right nor by filling "
            f"masks. Compare it by {'`ambilm eval infill` or ' if abilities.gap else ''}`ambilm finetune`."
        )
    if resolve_kind(abilities, wanted, purpose) is None:
        asked = " or ".join(KINDS[kind] for kind in _listed(wanted))
        return f"This model cannot give {asked}. Use --kind {possible[0]} for {KINDS[possible[0]]}."
    return None


def refuse_prefix(abilities: Abilities, r_bidir: Sequence[float]) -> str | None:
    """Why the model cannot go on left to right after a partly bidirectional prefix. None if it can."""
    if any(r_bidir) and not (abilities.prefix or _writes_after_bidirectional_prompt(abilities)):
        return "This model never read a bidirectional prefix before going on left to right. Use --r-bidir 0."
    return None


def default_prefix(abilities: Abilities) -> float:
    """The default `r_bidir` of a prompt: 1 if training always read prompts bidirectionally, otherwise 0."""
    return float(_writes_after_bidirectional_prompt(abilities) and not abilities.append_mask_causal)


def cloze_framing(abilities: Abilities, r_bidir: float) -> Framing | None:
    """UniLM's special tokens and segment types: of its left-to-right task at 0, else of its seq2seq task."""
    return abilities.append_mask if r_bidir else abilities.append_mask_causal or abilities.append_mask


def _writes_after_bidirectional_prompt(abilities: Abilities) -> bool:
    """Whether it learnt to write after a bidirectional text: as UniLM's seq2seq task does, or XLNet."""
    method, framing = next_token_method(abilities), abilities.append_mask
    seq2seq = method == "append_mask" and framing is not None and framing.types[0] != framing.types[1]
    return seq2seq or method == "query"


def refuse_filling(abilities: Abilities, r_bidir: Sequence[float]) -> str | None:
    if abilities.filling is None:
        instead = " Use --scoring full --candidates MASKED_MODEL." if next_token_method(abilities) else ""
        return f"This model never learnt to fill a mask.{instead}"
    attention, default = abilities.filling.attention, default_filling(abilities)
    if attention != "prefix" and any(share != default for share in r_bidir):
        return f"This model learnt to fill masks under {attention} attention only. Use --r-bidir {default:g}."
    return None


def default_filling(abilities: Abilities) -> float:
    """The default `r_bidir` for filling masks: 0 if that was learnt under causal attention, otherwise 1."""
    return float(abilities.filling is not None and abilities.filling.attention != "causal")
