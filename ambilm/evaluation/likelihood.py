"""The base class of evaluations that ask how likely a text is, of a model with any objective."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt, field_validator

from ambilm.changes import MayChange, non_default
from ambilm.errors import suggest
from ambilm.evaluation.base import Evaluation, without_repeats
from ambilm.evaluation.results import Scores, merge_sweep
from ambilm.inference.config import Share
from ambilm.inference.methods import KINDS, Kind, refuse_kind, refuse_prefix, resolve_kind
from ambilm.inference.prompts import PromptScorer
from ambilm.inference.scoring import Scorer
from ambilm.objectives import Abilities

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel


class BatchedEvaluation(Evaluation):
    """An evaluation that runs the model on batches of texts."""

    r_bidir: Annotated[tuple[Share, ...], AfterValidator(without_repeats)] = ()
    """The share of the given text that is read bidirectionally: a value, or a list to sweep."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides every random draw, together with the item that it is for."""
    batch_tokens: Annotated[PositiveInt, MayChange.ALWAYS] = 4096
    """The most tokens in one forward pass. It changes speed and memory, never the result."""


class LikelihoodEvaluation(BatchedEvaluation):
    """Subclasses call `log_likelihoods` in their `score`.

    This class picks the kind of likelihood that the model can give, states it in the result, refuses a model
    that has none, and calls `score` once for each value of `r_bidir`.
    """

    kind: Kind | Annotated[tuple[Kind, ...], Field(min_length=1)] | None = None
    """The kind of likelihood: exact, bound, given_length, pseudo or within_word. Of a list, the first that
    the model can give. Unset, that list."""
    samples: PositiveInt = 16
    """How many random maskings of each window estimate a diffusion model's bound."""

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kinds(cls, value: Any) -> Any:
        given = value.split(",") if isinstance(value, str) else value
        if not isinstance(given, list | tuple):
            return value
        names = [str(name).strip().replace("-", "_") for name in given]
        if unknown := [name for name in names if name not in KINDS]:
            raise ValueError(f"there is no kind '{unknown[0]}'. {suggest(unknown[0], KINDS)}")
        return names[0] if len(names) == 1 else names

    def log_likelihoods(self, model: "LanguageModel", pairs: Sequence[tuple[str, str]]) -> list[float]:
        """ln p(continuation | context) for each (context, continuation) pair. No space is put between them.

        The ranks divide the pairs, and each rank gets all the results.
        """
        return [-each.loss for each in PromptScorer(self.scorer(model)).score(pairs)]

    def refusal(self, abilities: Abilities) -> str | None:
        if refusal := refuse_kind(abilities, self.kind):
            return refusal
        kind = resolve_kind(abilities, self.kind)
        if kind != "bound" and non_default(self, "samples"):
            return f"--samples is for a diffusion model's bound, but this score is {kind}. Leave it out."
        if kind != "exact" and self.r_bidir:
            return f"--r-bidir is for left-to-right scores, but this one is {kind}. Leave it out."
        return refuse_prefix(abilities, self.r_bidir) if kind == "exact" else None

    def scorer(self, model: "LanguageModel") -> Scorer:
        """For use within `score`, where `r_bidir` has one value at most."""
        kind, r_bidir = resolve_kind(model.abilities, self.kind), next(iter(self.r_bidir), None)
        return Scorer(model, model.builder, kind, self.batch_tokens, r_bidir, self.samples, self.seed)

    def score_sweep(self, model: "LanguageModel", inputs: Any) -> Scores:
        points = [self.model_copy(update={"r_bidir": (share,)}) for share in self.r_bidir] or [self]
        scores = [Scores.require(point.score(model, inputs)) for point in points]
        metrics = merge_sweep(self.r_bidir, [each.metrics for each in scores])
        return replace(scores[0], metrics=metrics, kind=resolve_kind(model.abilities, self.kind))
