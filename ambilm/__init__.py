"""Pre-train language models under any mix of causal and bidirectional objectives."""

import os

__version__ = "0.1.0"

# MLflow reads this when first imported, and DeepSpeed imports it. A user's own setting wins.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
