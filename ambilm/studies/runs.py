"""The runs that a study asks for. Each kind of job makes its jobs from these, and `graph.Study` adds them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ambilm.cluster.job import JobFiles, JobId
from ambilm.studies.cells import Cell
from ambilm.studies.config import StudyConfig, budget_label
from ambilm.studies.evaluations import Entry
from ambilm.studies.spec import StudySpec
from ambilm.studies.tuning.choices import Choice
from ambilm.studies.tuning.search import Search


@dataclass(frozen=True)
class StudyRuns(ABC):
    """A study's runs, trials and controls, with their evaluations."""

    spec: StudySpec
    config: StudyConfig
    folder: Path
    evaluations: Mapping[str, Entry]
    cells: tuple[Cell, ...]
    """Its own runs, with each trunk before its endings. They lack the values that have yet to be chosen."""
    trials: tuple[Cell, ...]
    controls: tuple[Cell, ...]
    searches: Mapping[str, Search]
    """By label, with each after those whose choices it takes."""
    choices: Mapping[str, Choice]
    """By the label of their search, for those whose trials have chosen."""
    earlier: frozenset[str]
    """The names of the runs and trials that began under release 0.1.0."""

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def objectives(self) -> list[str]:
        """The labels of its objectives, with each ending after its trunk."""
        return list(dict.fromkeys(cell.objective for cell in self.cells))

    def files(self, job: JobId) -> JobFiles:
        return self.spec.files(job)

    @abstractmethod
    def digest(self, job: JobId) -> str:
        """Make a digest of a job's inputs, and of those of all the jobs that it needs."""

    def evaluations_of(self, cell: Cell) -> Mapping[str, Entry]:
        """Return a run's evaluations by label. A trial has only the one that chooses."""
        if cell.control:
            return {label: self.evaluations[label] for label in cell.beside}
        if not cell.trial_of:
            return self.evaluations
        return {search.by.label: search.by for search in self.searches.values() if search.by}

    def control_of(self, cell: Cell, label: str) -> Cell | None:
        """Find the control that is set beside a run on an evaluation, if that needs one."""
        return next((each for each in self.controls if cell.name in each.beside.get(label, ())), None)

    def refusal(self, cell: Cell, label: str) -> str | None:
        """Say why an evaluation makes no sense for a run, if it does not."""
        return cell.refusal(self.evaluations_of(cell)[label])

    def second_run(self, cell: Cell, label: str) -> Cell | None:
        """Find the run of the same scale and seed whose objective an evaluation names as its second model."""
        second = self.evaluations_of(cell)[label].second_model()
        if second and cell.control:  # it takes that of the first run beside it
            cell = next(each for each in self.cells if each.name in cell.beside[label])
        return self._cells_by_place.get((cell.scale, second, cell.seed)) if second else None

    def tuned_first(self, cell: Cell | None) -> set[str]:
        """Name the searches that must choose before this run or trial can start."""
        if cell is None:
            return set()
        labels = {*cell.tuning.sources.values(), *(cell.matched_to or cell).tuning.sources.values()}
        for label in reversed(list(self.searches)):
            if label in labels:
                labels.update(self.searches[label].given_by.values())
        return labels

    def keys_at_edge(self, cell: Cell) -> list[str]:
        """List a run's tuned keys whose chosen value is the least or the greatest that was tried."""
        chosen = {key: self.choices.get(label) for key, label in cell.tuning.sources.items()}
        return [key for key, choice in chosen.items() if choice and key in choice.at_edge]

    def tags(self, cell: Cell, parent: str | None) -> dict[str, str]:
        """Make a run's tags for MLflow, where `parent` is the study's run. Nothing reads them back."""
        tags = {"study": self.name, "size": cell.size, "objective": cell.objective, "seed": str(cell.seed)}
        more = {
            "budget": cell.budget and budget_label(cell.budget),
            "matched_to": cell.matched and str(cell.matched),
            "trial_of": cell.trial_of and self.searches[cell.trial_of].objective,
            "mlflow.parentRunId": parent,
        }
        return tags | {key: value for key, value in more.items() if value}

    @cached_property
    def _cells_by_place(self) -> dict[tuple[str, str, int], Cell]:
        return {(cell.scale, cell.objective, cell.seed): cell for cell in self.cells}
