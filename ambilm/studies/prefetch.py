"""Downloading, on a machine with internet, what a study's jobs will read on nodes without it."""

from ambilm.errors import error_prefix
from ambilm.evaluation.builtin.zeroshot import ZeroshotConfig
from ambilm.io.progress import say
from ambilm.pipelines.readers.columnar import download_dataset
from ambilm.records.location import Location
from ambilm.runs.folder import Run
from ambilm.runs.stored_model import open_model
from ambilm.studies.graph import Study


def prefetch(study: Study) -> list[str]:
    """Put the study's models, data sets and lm-eval tasks in the Hugging Face cache, and name them."""
    models = [cell.config.init_from for cell in study.cells]
    models += [
        second
        for each in study.evaluations.values()
        if (second := each.second_model()) not in study.objectives
    ]
    fetched = [name for name in dict.fromkeys(models) if name and not Run.at(name).path.exists()]
    for name in fetched:
        open_model(name)  # which downloads its config, tokenizer and weights
    locations = [source.path for cell in study.cells for source in cell.config.data.sources]
    for label, entry in study.evaluations.items():
        with error_prefix(f"In the evaluation '{label}'"):
            locations += entry.config.input_locations().values()
            if isinstance(entry.config, ZeroshotConfig) and not entry.config.data:
                fetched += entry.config.load_tasks()["tasks"]
    for location in dict.fromkeys(locations):
        if Location(location).is_url:
            say(f"warning: {location} is not cached. If the nodes cannot reach it, copy it.")
        elif Location(location).is_dataset:
            download_dataset(location)
            fetched.append(location)
    return list(dict.fromkeys(fetched))
