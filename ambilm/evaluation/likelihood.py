"""The base class of evaluations that ask how likely a text is, of a model with any objective."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt, PrivateAttr, field_validator

from ambilm.changes import MayChange, non_default
from ambilm.errors import UserError, suggest
from ambilm.evaluation.base import Evaluation, without_repeats
from ambilm.evaluation.results import Scores, merge_sweep
from ambilm.inference.config import Share
from ambilm.inference.exposure import Exposure
from ambilm.inference.methods import (
    KINDS,
    Kind,
    Purpose,
    refuse_kind,
    refuse_prefix,
    resolve_kind,
    tells_length,
)
from ambilm.inference.prompts import PromptScorer
from ambilm.inference.scoring import Scorer
from ambilm.objectives import Abilities
from ambilm.records.result import is_accuracy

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

    This class picks the kind of likelihood that the model can give, refuses a model that has none, and calls
    `score` once for each value of `r_bidir`. In the result it states the kind, what the model was told, and
    how many prompts were cut.
    """

    kind: Kind | Annotated[tuple[Kind, ...], Field(min_length=1)] | None = None
    """The kind of likelihood: exact, bound, given_length, within_word or pseudo. Of a list, the first that
    the model can give. Unset, its best one that shows it no part of the answer."""
    samples: PositiveInt = 16
    """How many random maskings of each window estimate a diffusion model's bound."""

    _exposure: Exposure | None = PrivateAttr(None)
    """It is set on the copy whose `score` is being called."""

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

    def log_likelihoods(
        self,
        model: "LanguageModel",
        pairs: Sequence[tuple[str, str]],
        questions: Sequence[Hashable] | None = None,
    ) -> list[float]:
        """ln p(continuation | context) for each (context, continuation) pair. No space is put between them.

        `questions` names the question that each pair is an option of, as by its number. Unset, each pair is a
        question by itself. The ranks divide the pairs, and each rank gets all the results.
        """
        return [-each.loss for each in PromptScorer(self.scorer(model)).score(pairs, questions=questions)]

    def refusal(self, abilities: Abilities) -> str | None:
        kind = self._resolve_kind(abilities, self._purpose())
        if kind is None:
            return refuse_kind(abilities, self.kind, self._purpose())
        if kind != "bound" and non_default(self, "samples"):
            return f"--samples is for a diffusion model's bound, but this score is {kind}. Leave it out."
        if kind != "exact" and self.r_bidir:
            return f"--r-bidir is for left-to-right scores, but this one is {kind}. Leave it out."
        return refuse_prefix(abilities, self.r_bidir) if kind == "exact" else None

    def scored_as(self, abilities: Abilities) -> str:
        kind = self._resolve_kind(abilities, self._purpose())
        if kind is None or kind == "exact":
            return ""
        is_told = tells_length(abilities, kind)
        if self._purpose() == "answer":  # accuracies of every kind compare
            return "with the answer's length told, unless all options have the same" if is_told else ""
        return f"by {KINDS[kind]}" if is_told else "by filling masks from left to right"

    def shows_answer(self, abilities: Abilities) -> bool:
        return self._resolve_kind(abilities, self._purpose()) == "pseudo"

    def scorer(self, model: "LanguageModel") -> Scorer:
        """For use within `score`, where `r_bidir` has one value at most."""
        purpose = self._purpose()
        kind = self._resolve_kind(model.abilities, purpose)
        if kind is None:
            raise UserError(str(self.refusal(model.abilities)))
        sentence_kind = self._resolve_kind(model.abilities, "sentence") if purpose == "answer" else None
        return Scorer(
            model,
            model.builder,
            kind,
            self.batch_tokens,
            r_bidir=next(iter(self.r_bidir), None),
            samples=self.samples,
            seed=self.seed,
            sentence_kind=sentence_kind,
            exposure=self._exposure or Exposure(),
        )

    def score_sweep(self, model: "LanguageModel", inputs: Any) -> Scores:
        points = [self.model_copy(update={"r_bidir": (share,)}) for share in self.r_bidir]
        scores = []
        for point in points or [self.model_copy()]:
            exposure = Exposure()  # every point asks the same, so the last one's record stands for all
            point._exposure = exposure
            scores.append(Scores.require(point.score(model, inputs)))
        if len(exposure.kinds) > 1 and not _are_accuracies(scores[0]):  # those compare across kinds
            raise mixed_kinds(self.scorer(model))
        details = dict(scores[0].details)
        if exposure.window is not None:
            details |= {"window": exposure.window, "truncated": exposure.truncated}
        return replace(
            scores[0],
            metrics=merge_sweep(self.r_bidir, [each.metrics for each in scores]),
            details=details,
            kind=exposure.kinds.pop() if len(exposure.kinds) == 1 else self.scorer(model).kind,
            told=tuple(sorted({*scores[0].told, *exposure.told})),
        )

    def _resolve_kind(self, abilities: Abilities, purpose: Purpose) -> Kind | None:
        """Only the bound has samples, so to set their number is to ask for it."""
        wants_bound = self.kind is None and abilities.diffusion and bool(non_default(self, "samples"))
        return resolve_kind(abilities, "bound" if wants_bound else self.kind, purpose)

    def _purpose(self) -> Purpose:
        return "answer"


def _are_accuracies(scores: Scores) -> bool:
    return all(
        metric.item_scores.accuracy if metric.item_scores else is_accuracy(name, None)
        for name, metric in scores.metrics.items()
    )


def mixed_kinds(scorer: Scorer) -> UserError:
    """Return the refusal of a result whose likelihoods would be of two kinds, of which it can state one."""
    return UserError(
        f"This model scores an answer after its context by {KINDS[scorer.kind]}, but a text with no context "
        f"by {KINDS[scorer.sentence_kind or scorer.kind]}, and one result cannot hold both. Evaluate the "
        "texts with no context, such as lm-eval's `loglikelihood_rolling` tasks or minimal pairs, in a "
        "command or a study's entry of their own."
    )
