"""The faults that ambilm's scorers have had, and which stored results each of them moved.

A result records as its `scorer_revision` how many of these corrections it was made with. One that a later
correction would have moved is outdated: it can be read, but a study makes it again and no verdict rests on
it. Every other result stays valid.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ambilm.records import finetuning_faults, scoring_faults
from ambilm.records.result_facts import ResultFacts


@dataclass(frozen=True)
class Correction:
    """One change to a scorer, after which some of its earlier results are wrong."""

    fault: str
    """The end of the sentence "Its result was made with ..."."""
    moves: Callable[[ResultFacts], bool]
    """Tells from the header of an earlier result whether it may have the fault."""


# Results store their place in this list, so only ever add to its end.
CORRECTIONS: list[Correction] = [
    Correction(
        "a head that asked about a word or an answer before it had read it",
        finetuning_faults.asked_before_reading,
    ),
    Correction(
        "a setting that was chosen on the items that it reports", finetuning_faults.chose_on_reported_items
    ),
    Correction("learning rates that may have stopped short of the best one", finetuning_faults.stopped_short),
    Correction("a scorer that showed the model part of the answer", scoring_faults.showed_the_answer),
    Correction("other random masks for each option", scoring_faults.drew_masks_for_each_option),
    Correction(
        "a scorer that did not leave out the items that were trained on", finetuning_faults.kept_copies
    ),
]


def fault_of(result: ResultFacts) -> str | None:
    """Name the first fault that `result` may have and that has since been corrected."""
    for correction in CORRECTIONS[result.scorer_revision :]:
        if correction.moves(result):
            return correction.fault
    return None
