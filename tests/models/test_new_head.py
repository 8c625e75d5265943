"""The head and the objective of docs/guides/extending/head.md, added as one file each."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode

from ambilm.errors import UserError
from ambilm.example import Targets
from ambilm.exporting.export import export
from ambilm.models.batch import Batch
from ambilm.models.config import HeadConfig
from ambilm.models.flops import training_flops
from ambilm.models.heads.base import pretraining_heads
from ambilm.models.parameters import count_parameters
from ambilm.models.transformer import Transformer
from ambilm.objectives import objective_from
from ambilm.objectives.validation import check_example
from ambilm.runs.folder import Run
from ambilm.training.pretrain import train
from tests.extending import files_of, installed, run_ranks_with
from tests.models.small import VOCABULARY, document_of, random_weights, small_spec, text
from tests.paths import ROOT
from tests.reference import reference_logits
from tests.training.runs import assert_same_run, small, tensors

LABELS = np.arange(13) % 2


@pytest.fixture
def toy(tmp_path):
    with installed("head", tmp_path / "source"):
        yield


def spec_and_example():
    spec = small_spec(segment_types=0).model_copy(
        update={"heads": {"replaced": pretraining_heads()["replaced"]}}
    )
    return spec, replace(text(13, reveal=0), targets={"replaced": Targets.of(np.arange(13), LABELS)})


def test_its_loss_and_flops_are_those_of_plain_torch(toy):
    spec, example = spec_and_example()
    weights = random_weights(spec)
    weights["heads.replaced.output.weight"] = weights["words.weight"][:2]  # as in the reference's logits
    logits = reference_logits(weights, spec.config, example)[:, :2] + weights["heads.replaced.output.bias"]
    model = Transformer.whole(spec, weights)
    expected = cross_entropy(logits, torch.tensor(LABELS), reduction="none")
    torch.testing.assert_close(model.losses(example)["replaced"], expected)

    unfused = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with unfused, FlopCounterMode(display=False) as counter:
        model.train()(Batch(example, spec, model.placement, model.device))[0].backward()
    assert counter.get_total_flops() == training_flops(spec, example)


def test_it_trains_the_same_in_any_layout_and_is_left_out_of_an_export(toy, corpus, tmp_path):
    runs = []
    for ranks, parallel in ((1, {}), (2, {"zero": 3}), (2, {"pipeline": 2})):
        config, out = small(corpus, "detect:Detect", {"parallel": parallel}), tmp_path / f"run{len(runs)}"
        run_ranks_with("head", tmp_path / "source", ranks, train, config, out)
        runs.append(Run(out))
        assert_same_run(runs[-1], runs[0], tolerance=1e-5)
    assert tensors(runs[0])["model.heads.replaced.output.bias"].all()
    assert export(runs[0].path, tmp_path / "out").left_out == ("The replaced head.",)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(Targets.of([0], [2]), "labels from 0 to 1"), (Targets.of([[0, 1]], [0]), "each read 1 slot")],
)
def test_its_targets_are_checked(toy, targets, message):
    example = replace(text(5), targets={"replaced": targets})
    with pytest.raises(UserError, match=message):
        check_example(objective_from("detect:Detect"), example, document_of([9] * 5), VOCABULARY)


def test_layers_that_differ_from_the_specs_are_refused(tmp_path):
    with installed("head", tmp_path, lambda code: code.replace("self.classes)}", "self.classes, False)}")):
        spec, _ = spec_and_example()
        with pytest.raises(TypeError, match="unlike its parameter_specs"):
            Transformer.whole(spec, random_weights(spec))


def test_a_stored_head_that_this_release_lacks_is_named():
    with pytest.raises(UserError, match="unknown kind of head 'replaced'"):
        count_parameters(small_spec().model_copy(update={"heads": {"a": HeadConfig(kind="replaced")}}))


def test_a_copy_of_the_package_with_the_new_files_shows_and_plans_without_torch(tmp_path):
    shutil.copytree(ROOT / "ambilm", tmp_path / "ambilm")
    for path, code in (files_of("head") | files_of("optimizer") | files_of("model-family")).items():
        (tmp_path / path).write_text(code)
    study = "{data: d, sizes: tiny, objectives: [{a: ['detect:Detect']}], set: {optimizer.name: rmsprop}}"
    (tmp_path / "study.yaml").write_text(study)
    code = (
        "import sys, ambilm; from ambilm.huggingface.family import FAMILIES\n"
        "ambilm.show(['detect:Detect'], 'The cat sat.'); FAMILIES.get('stablelm')\n"
        "assert ambilm.plan(ambilm.load_study('study.yaml')).runs[0].flops\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
