"""Which of a study's models could not be exported, said before they train."""

from collections.abc import Iterable

from ambilm.exporting.target import export_caution
from ambilm.studies.planning.resolve import Resolved


def export_cautions(runs: Iterable[Resolved]) -> list[str]:
    """Give each reason once, with the objectives and the sizes that it holds for."""
    one_of_each = {(run.cell.size, run.cell.objective): run for run in runs}
    objectives: dict[tuple[str, str], list[str]] = {}
    for (size, objective), run in one_of_each.items():
        caution = export_caution(run.workload.spec, run.config.objective)
        if caution:
            objectives.setdefault((caution, size), []).append(objective)
    sizes: dict[tuple[str, str], list[str]] = {}
    for (caution, size), labels in objectives.items():
        sizes.setdefault((caution, ", ".join(labels)), []).append(size)
    return [f"{labels} at {', '.join(where)}: {caution}" for (caution, labels), where in sizes.items()]
