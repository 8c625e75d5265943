import os

# Test processes run side by side, and threads that wait by spinning would starve one another.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("MLFLOW_TRACKING_URI", None)  # never a developer's own server

import ambilm  # noqa: F401  turns MLflow's telemetry off before any test imports MLflow
