"""The only imports of private modules in this folder. No public function returns a run's batches."""

from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.pipelines.corpus.mix import CorpusMix
from ambilm.pipelines.loader.loader import Loader


def _loader(config):
    return Loader(
        CorpusMix((Corpus.open(source.path), source.weight) for source in config.data.sources),
        config.objective,
        seed=config.train.seed,
        global_batch=config.train.global_batch,
        total_steps=config.train.steps,
        lanes=range(config.train.global_batch),
        isolate_documents=config.data.isolate_documents,
    )


def training_batches(config):
    """For each step of a `RunConfig`, one `Example` per row of the global batch."""
    return list(_loader(config).steps())


def held_out_rows(config, progress):
    """The `Example`s that validation scores at this share of the run."""
    return _loader(config).holdout(config.train.validate_rows, progress=progress)
