"""Pre-train language models under any mix of causal and bidirectional objectives.

`__init__.pyi` lists the public names, and every module is private. Each name is imported when it is first
used, so that `import ambilm` is instant and a login node needs no torch.
"""

import os

import lazy_loader

__version__ = "0.2.0"

# MLflow reads this when first imported, and DeepSpeed imports it. A user's own setting wins.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
