"""What the finished runs of each size and objective had, and what they spent."""

from dataclasses import dataclass

from ambilm.models.parameters import count_parameters, count_without_embeddings
from ambilm.runs.checkpoints import last_saved
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Spending:
    """Of one seed. An ending's includes its trunk's."""

    size: str
    objective: str
    parameters: int
    parameters_without_embeddings: int
    tokens: int
    flops: int
    passes: float | None
    """None where the corpus cannot be read."""


def spending(study: Study) -> list[Spending]:
    workloads, found = Workloads(study.config, needs_data=False, warn=False), {}
    for cell in study.cells:
        if (
            (key := (cell.scale, cell.objective)) not in found
            and (last := last_saved(cell.run))
            and last.finished
        ):
            sizes = count_parameters(last.spec), count_without_embeddings(last.spec)
            passes = workloads.passes(cell.config, last.step)
            found[key] = Spending(*key, *sizes, last.counters.tokens, last.counters.flops, passes)
    return list(found.values())
