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
    "errors": ["AmbilmError", "Diverged", "Interrupted", "UserError"],
    "evaluation.config": ["GenerationConfig", "InfillConfig", "PerplexityConfig", "ZeroshotConfig"],
    "evaluation.finetune.config": ["FinetuneConfig"],
    "evaluation.finetune.predictor": ["Predictor"],
    "evaluation.finetune.start": ["finetune"],
    "evaluation.infill": ["infill"],
    "evaluation.model": ["LanguageModel", "load"],
    "evaluation.perplexity": ["perplexity"],
    "evaluation.zeroshot": ["zeroshot"],
    "example": ["Example", "Targets", "prefix_reveal"],
    "pipelines.corpus": ["inspect"],
    "pipelines.document": ["Document"],
    "pipelines.objectives": ["Abilities", "Context", "Filling", "Framing", "Needs", "Objective"],
    "pipelines.preparation": ["prepare"],
    "pipelines.show": ["show"],
    "studies.cancel": ["cancel"],
    "studies.cluster": ["load_cluster"],
    "studies.demo": ["demo"],
    "studies.doctor": ["doctor"],
    "studies.plan": ["plan"],
    "studies.report": ["report"],
    "studies.status": ["status"],
    "studies.study": ["load_study"],
    "studies.submit": ["submit"],
    "studies.tracking": ["sync"],
    "training.config": ["RunConfig"],
    "training.merging": ["load_config"],
    "training.export": ["export"],
    "training.pretrain": ["train"],
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}

if TYPE_CHECKING:
    from ambilm.errors import AmbilmError as AmbilmError
    from ambilm.errors import Diverged as Diverged
    from ambilm.errors import Interrupted as Interrupted
    from ambilm.errors import UserError as UserError
    from ambilm.evaluation.config import GenerationConfig as GenerationConfig
    from ambilm.evaluation.config import InfillConfig as InfillConfig
    from ambilm.evaluation.config import PerplexityConfig as PerplexityConfig
    from ambilm.evaluation.config import ZeroshotConfig as ZeroshotConfig
    from ambilm.evaluation.finetune.config import FinetuneConfig as FinetuneConfig
    from ambilm.evaluation.finetune.predictor import Predictor as Predictor
    from ambilm.evaluation.finetune.start import finetune as finetune
    from ambilm.evaluation.infill import infill as infill
    from ambilm.evaluation.model import LanguageModel as LanguageModel
    from ambilm.evaluation.model import load as load
    from ambilm.evaluation.perplexity import perplexity as perplexity
    from ambilm.evaluation.zeroshot import zeroshot as zeroshot
    from ambilm.example import Example as Example
    from ambilm.example import Targets as Targets
    from ambilm.example import prefix_reveal as prefix_reveal
    from ambilm.pipelines.corpus import inspect as inspect
    from ambilm.pipelines.document import Document as Document
    from ambilm.pipelines.objectives import Abilities as Abilities
    from ambilm.pipelines.objectives import Context as Context
    from ambilm.pipelines.objectives import Filling as Filling
    from ambilm.pipelines.objectives import Framing as Framing
    from ambilm.pipelines.objectives import Needs as Needs
    from ambilm.pipelines.objectives import Objective as Objective
    from ambilm.pipelines.preparation import prepare as prepare
    from ambilm.pipelines.show import show as show
    from ambilm.studies.cancel import cancel as cancel
    from ambilm.studies.cluster import load_cluster as load_cluster
    from ambilm.studies.demo import demo as demo
    from ambilm.studies.doctor import doctor as doctor
    from ambilm.studies.plan import plan as plan
    from ambilm.studies.report import report as report
    from ambilm.studies.status import status as status
    from ambilm.studies.study import load_study as load_study
    from ambilm.studies.submit import submit as submit
    from ambilm.studies.tracking import sync as sync
    from ambilm.training.config import RunConfig as RunConfig
    from ambilm.training.export import export as export
    from ambilm.training.merging import load_config as load_config
    from ambilm.training.pretrain import train as train
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ambilm' has no attribute '{name}'")
        return getattr(importlib.import_module(f"ambilm.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
