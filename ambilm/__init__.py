"""Pre-train language models under any mix of causal and bidirectional objectives.

The names in `__all__` are the public interface, and every module is private. Each name is imported when it is
first used, so that `import ambilm` is instant and a login node needs no torch.
"""

import importlib
import os
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# MLflow reads this when first imported, and DeepSpeed imports it. A user's own setting wins.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

_PUBLIC = {
    "diagnostics.doctor": ["doctor"],
    "document": ["Document"],
    "errors": ["AmbilmError", "Diverged", "Interrupted", "UserError"],
    "evaluation.config": ["InfillConfig", "PerplexityConfig", "ZeroshotConfig"],
    "evaluation.infill": ["infill"],
    "evaluation.perplexity": ["perplexity"],
    "evaluation.zeroshot.zeroshot": ["zeroshot"],
    "example": ["Example", "Targets", "prefix_reveal"],
    "exporting.export": ["export"],
    "finetuning.config": ["FinetuneConfig"],
    "finetuning.finetune": ["finetune"],
    "finetuning.predictor": ["Predictor"],
    "inference.config": ["GenerationConfig"],
    "inference.model": ["LanguageModel", "load"],
    "objectives": ["Abilities", "Context", "Filling", "Framing", "Needs", "Objective"],
    "pipelines.corpus.corpus": ["inspect"],
    "pipelines.prepare.preparation": ["prepare"],
    "preview.show": ["show"],
    "runs.config": ["RunConfig"],
    "runs.presets": ["load_config"],
    "studies.cluster": ["load_cluster"],
    "studies.demo": ["demo"],
    "studies.jobs.cancel": ["cancel"],
    "studies.jobs.status": ["status"],
    "studies.jobs.submit": ["submit"],
    "studies.jobs.tracking": ["sync"],
    "studies.planning.plan": ["plan"],
    "studies.report.report": ["report"],
    "studies.study": ["load_study"],
    "training.pretrain": ["train"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}

if TYPE_CHECKING:
    from ambilm.diagnostics.doctor import doctor as doctor
    from ambilm.document import Document as Document
    from ambilm.errors import AmbilmError as AmbilmError
    from ambilm.errors import Diverged as Diverged
    from ambilm.errors import Interrupted as Interrupted
    from ambilm.errors import UserError as UserError
    from ambilm.evaluation.config import InfillConfig as InfillConfig
    from ambilm.evaluation.config import PerplexityConfig as PerplexityConfig
    from ambilm.evaluation.config import ZeroshotConfig as ZeroshotConfig
    from ambilm.evaluation.infill import infill as infill
    from ambilm.evaluation.perplexity import perplexity as perplexity
    from ambilm.evaluation.zeroshot.zeroshot import zeroshot as zeroshot
    from ambilm.example import Example as Example
    from ambilm.example import Targets as Targets
    from ambilm.example import prefix_reveal as prefix_reveal
    from ambilm.exporting.export import export as export
    from ambilm.finetuning.config import FinetuneConfig as FinetuneConfig
    from ambilm.finetuning.finetune import finetune as finetune
    from ambilm.finetuning.predictor import Predictor as Predictor
    from ambilm.inference.config import GenerationConfig as GenerationConfig
    from ambilm.inference.model import LanguageModel as LanguageModel
    from ambilm.inference.model import load as load
    from ambilm.objectives import Abilities as Abilities
    from ambilm.objectives import Context as Context
    from ambilm.objectives import Filling as Filling
    from ambilm.objectives import Framing as Framing
    from ambilm.objectives import Needs as Needs
    from ambilm.objectives import Objective as Objective
    from ambilm.pipelines.corpus.corpus import inspect as inspect
    from ambilm.pipelines.prepare.preparation import prepare as prepare
    from ambilm.preview.show import show as show
    from ambilm.runs.config import RunConfig as RunConfig
    from ambilm.runs.presets import load_config as load_config
    from ambilm.studies.cluster import load_cluster as load_cluster
    from ambilm.studies.demo import demo as demo
    from ambilm.studies.jobs.cancel import cancel as cancel
    from ambilm.studies.jobs.status import status as status
    from ambilm.studies.jobs.submit import submit as submit
    from ambilm.studies.jobs.tracking import sync as sync
    from ambilm.studies.planning.plan import plan as plan
    from ambilm.studies.report.report import report as report
    from ambilm.studies.study import load_study as load_study
    from ambilm.training.pretrain import train as train
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ambilm' has no attribute '{name}'")
        return getattr(importlib.import_module(f"ambilm.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
