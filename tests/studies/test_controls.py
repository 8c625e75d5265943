"""Which controls a study scores, and that they have learnt nothing."""

import json

import pytest

import ambilm
from ambilm.cli.study_text import describe_plan, describe_status
from ambilm.evaluation.base import Evaluation
from ambilm.runs.stored_model import open_model
from ambilm.studies.study import read_difference
from tests.corpora import make_texts
from tests.studies.samples import make_study, size

SIMILARITY = {"method": "similarity", "data": "pairs.jsonl"}
TUNING = {"method": "finetune", "task": "sst2", "data": "glue"}
PHASES = [{"objective": "nxtuni", "share": 0.5}, {"objective": "mskbi", "share": 0.5}]
VARIANTS = ["nxtuni", "nxtpre", "mskuni", "mskbi", "hybuni", "hybpre"]


class Probe(Evaluation):
    needs_control = True

    def score(self, model, inputs):
        raise NotImplementedError


def controls(study):
    return {cell.name: list(study.evaluations_of(cell)) for cell in study.controls}


@pytest.mark.parametrize(
    ("objectives", "evaluations", "expected"),
    [
        (VARIANTS, {"perplexity": {}, "infill": {}}, {}),
        (["nxtuni", "mskbi"], {"zeroshot": {}}, {"nxtuni": ["zeroshot"], "mskbi": ["zeroshot"]}),
        (VARIANTS, {"sts": SIMILARITY, "sst2": TUNING}, {"nxtuni": ["sts", "sst2"], "mskbi": ["sts"]}),
        (VARIANTS, {"sts": SIMILARITY | {"attention": "causal", "at": 0.5}}, {"nxtuni": ["sts"]}),
        (["mskbi", "bert"], {"sst2": TUNING}, {"mskbi": ["sst2"], "bert": ["sst2"]}),
        (
            ["nxtuni", {"post": {"model.norm_placement": "post"}}],
            {"t": TUNING},
            {"nxtuni": ["t"], "post": ["t"]},
        ),
        (["nxtuni", {"fast": {"optimizer.lr": 1}}], {"own": f"{__name__}:Probe"}, {"nxtuni": ["own"]}),
    ],
)
def test_there_is_one_control_for_each_way_of_reading_a_model(tmp_path, objectives, evaluations, expected):
    study = make_study(tmp_path, objectives=objectives, evaluations=evaluations, seeds=[0, 1])
    assert controls(study) == {f"control-s-{objective}": labels for objective, labels in expected.items()}


def test_a_run_is_set_beside_the_control_of_its_size_and_its_last_attention(tmp_path):
    objectives = ["nxtuni", {"switch": {"objective": {"name": "schedule", "phases": PHASES}}}, "mskbi"]
    evaluations = {"sts": SIMILARITY, "sst2": TUNING | {"sizes": ["m"]}, "perplexity": {}}
    study = make_study(
        tmp_path, sizes={"s": size(16), "m": size(32)}, objectives=objectives, evaluations=evaluations
    )
    for cell in study.cells:
        control = study.control_of(cell, "sts")
        attention = "causal" if cell.objective == "nxtuni" else "bidirectional"
        assert control.config.model == cell.config.model
        assert control.config.objective.at(0).abilities().attention == attention
        assert bool(study.control_of(cell, "sst2")) == (cell.size == "m")
        assert study.control_of(cell, "perplexity") is None
    assert len(study.controls) == 4


def test_plan_status_and_submit_have_the_controls(tmp_path):
    study = make_study(tmp_path, evaluations={"sts": SIMILARITY})
    assert "The 1 control(s) learn nothing, and are scored on sts" in describe_plan(ambilm.plan(study))
    assert "control-s-nxtuni" in describe_status(study, ambilm.status(study))
    own = [("control-s-nxtuni", "train"), ("control-s-nxtuni", "sts")]
    assert [(each.run, each.task) for each in ambilm.submit(study, dry_run=True, only="controls")] == own
    assert {(each.run, each.task) for each in ambilm.submit(study, dry_run=True)} > set(own)


@pytest.mark.slow
def test_a_control_has_the_initial_weights_or_else_the_starting_models(tmp_path, corpus, model_of):
    import torch

    from ambilm.models.weights import initial_weights

    texts = make_texts(24)
    pairs = [{"sentence1": texts[i], "sentence2": texts[-i - 1], "score": i} for i in range(12)]
    (file := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    start = model_of("nxtuni").stored
    sizes = {"s": size(16), "start": {"init_from": start.name}}
    study = make_study(tmp_path, corpus, sizes=sizes, evaluations={"sts": SIMILARITY | {"data": str(file)}})
    ambilm.submit(study, only="controls")

    assert [cell.control for cell in study.controls] == ["an untrained model", "the starting model"]
    untrained, started = (open_model(cell.run.path) for cell in study.controls)
    for model, expected in ((untrained, initial_weights(untrained.spec, 0)), (started, start.weights())):
        for name, tensor in model.weights().items():
            torch.testing.assert_close(tensor[:], expected[name][:], rtol=0, atol=1e-25)
    details = read_difference(study).outcomes["control-start-nxtuni"].results["sts"].details
    assert (details["attention"], details["max_length"]) == ("causal", 32)  # as the runs read, on their rows
