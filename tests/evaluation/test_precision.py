"""An evaluation's `fast_paths`: TF32 on a GPU, said in the result, and nowhere else."""

from types import SimpleNamespace

import pytest
import torch

from ambilm import Evaluation, Metric, Scores, UserError, evaluate, load
from ambilm.inference import model as loading


class Switch(Evaluation):
    def score(self, model, inputs):
        return Scores({"tf32": Metric(torch.backends.cuda.matmul.allow_tf32, higher_is_better=True)})


@pytest.mark.parametrize(
    ("device", "setting", "tf32", "dtype"),
    [("cuda", "auto", 1, "tensorfloat32"), ("cuda", False, 0, "float32"), ("cpu", "auto", 0, "float32")],
)
def test_a_gpu_scores_in_tf32_unless_told_not_to(model_of, monkeypatch, device, setting, tf32, dtype):
    model = model_of("nxtuni")
    world = SimpleNamespace(device=torch.device(device), on_rank0=lambda work: work())
    monkeypatch.setattr(loading, "current_world", lambda: world)
    result = evaluate(model, Switch(fast_paths=setting))
    assert (result["metrics"]["tf32"], result["dtype"]) == (tf32, dtype)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_setting_that_comes_too_late_for_a_loaded_model_is_refused(model_of):
    name = model_of("nxtuni").stored.name
    with pytest.raises(UserError, match="Give `fast_paths` to `load`"):
        evaluate(load(name, fast_paths=True), Switch(fast_paths=False))
    with pytest.raises(UserError, match="Give `precision` to `load`"):
        evaluate(load(name), Switch(precision="bf16"))
