"""What the fork server does once, so that its children start in milliseconds."""

import gc
import importlib

from tests import fork_server, mlflow_database

MODULES = (
    "ambilm.cli.main",
    "ambilm.finetuning.grid",
    "ambilm.inference.model",
    "ambilm.training.rank",
    "matplotlib.figure",
    "mlflow.store.tracking.sqlalchemy_store",
    "scipy.stats",
    "tests.training.runs",
    # Test modules import these, and each rank imports the module of its test.
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    # The libraries import these only as the first layer and the first engine are built.
    "deepspeed.module_inject.auto_ep",
    "deepspeed.module_inject.auto_ep_layer",
    "megatron.core.transformer.moe.moe_layer",
)

gc.disable()  # the imports make millions of objects and no garbage
for module in MODULES:
    importlib.import_module(module)
mlflow_database.copy_instead_of_migrating()
mlflow_database.empty_database()
fork_server.serve_children_too()
gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts
gc.enable()
