"""Which of attention's fast paths suit a job, each with its check against the dense rule."""

from functools import partial

from ambilm.models.attention import flex
from ambilm.models.fast.job import Job
from ambilm.models.fast.paths import FastPath, Probe


def attention_probes(job: Job) -> dict[FastPath, Probe]:
    config = job.spec.config
    if job.tuned_for_gpu and flex.suits(config, job.device):
        return {FastPath.FLEX_ATTENTION: partial(flex.compare_with_dense, config.head_width, job.device)}
    return {}
