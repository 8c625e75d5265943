"""Jobs that start together, and what each is given: its ranks, its script and its settings."""

import os
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ambilm.cluster.job import Launch
from ambilm.cluster.profile import Cluster
from ambilm.cluster.script import render_script
from ambilm.errors import error_prefix
from ambilm.io.yaml import dump_yaml
from ambilm.records.location import Location
from ambilm.studies.evaluations import STEP
from ambilm.studies.job import TRAIN, Job
from ambilm.studies.planning.resolve import Resolved, resolve
from ambilm.studies.planning.workload import Workloads
from ambilm.studies.study import Study


@dataclass(frozen=True)
class Site:
    """Where jobs run: on a cluster, or else here with `nproc` processes each."""

    cluster: Cluster | None
    nproc: int | None
    workloads: Workloads


class Batch:
    """The `due` jobs of a study, or of its trials. Each waits for the `unfinished` that it needs."""

    def __init__(
        self, study: Study, site: Site, due: Sequence[Job], unfinished: Collection[Job] = ()
    ) -> None:
        self.study, self.site, self.due = study, site, list(due)
        self.runs: Mapping[str, Resolved] = resolve(study, site.cluster, site.workloads, site.nproc)
        self._unfinished = {*due, *unfinished}

    def after(self, job: Job) -> list[Job]:
        needed = self.study.prerequisites(self.runs[job.run_name].cell, job.task)
        return [each for each in needed if each in self._unfinished]

    def ranks(self, job: Job) -> int:
        run, cluster = self.runs[job.run_name], self.site.cluster
        if job.task == TRAIN:
            return run.ranks
        with error_prefix(f"In the evaluation '{job.task}' of {job.run_name}"):
            given = cluster.evaluation.ranks if cluster else None
            return self.study.evaluations[job.task].ranks(run.config.model, given, self.site.nproc)

    def script(self, job: Job) -> str:
        """The sbatch script, or for a local job its command."""
        ranks = self.ranks(job)
        if not (cluster := self.site.cluster):
            return shlex.join([sys.executable, "-m", *job.command(ranks)]) + "\n"
        if job.task == TRAIN:
            nodes = self.runs[job.run_name].nodes
            launch = Launch(job.command(), ranks, nodes, self.mounts(job), True, job.run.saved_file)
            return render_script(job.files, launch, cluster)
        with error_prefix(f"In the evaluation '{job.task}'"):
            saves = self.study.evaluations[job.task].saves
            return render_script(
                job.files, Launch(job.command(), ranks, None, self.mounts(job), saves), cluster
            )

    def mounts(self, job: Job) -> list[Path]:
        """What the job must see from inside a container."""
        config, entry = self.runs[job.run_name].config, self.study.evaluations.get(job.task)
        named = [source.path for source in config.data.sources if Location(source.path).is_local]
        model = entry.second_model() if entry else config.init_from
        if local := model and Path(model).expanduser().exists():
            named.append(str(model))
        from_hub = (model and not local and model not in self.study.objectives) or (
            entry and entry.config.uses_hub()
        )
        if (
            from_hub
            and (cache := Path(os.environ.get("HF_HOME", "~/.cache/huggingface")).expanduser()).is_dir()
        ):
            named.append(str(cache))
        mounts = [self.study.folder, *(Path(path).expanduser().absolute() for path in named)]
        # A benchmark's file may need others beside it: a task's own code, or the answers.
        beside = entry and entry.method == "zeroshot"
        return mounts + [
            path.parent if beside and path.is_file() else path for path in (entry.paths() if entry else ())
        ]

    def write_settings(self, parent: str | None) -> None:
        """`parent` is the study's MLflow run."""
        for job in self.due:
            cell = self.runs[job.run_name].cell
            if job.task == TRAIN:
                settings = self.runs[job.run_name].config.model_dump(mode="json")
                settings["tracking"]["tags"] |= self.study.tags(cell, parent)
                if matched := self.study.matched_budget(cell):
                    settings["tracking"]["tags"]["matched_to"] = matched
            else:
                settings = self.study.evaluation_settings(cell, job.task)
                if step := self.runs[job.run_name].scored_steps.get(job.task):
                    settings[STEP] = step
            job.reset(dump_yaml(settings))
