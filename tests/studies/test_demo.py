import re

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.studies.demo import _claim, demo
from tests.studies.samples import command

RELEASED_STUDY = """\
# Written by `ambilm demo`. To build on it, edit it and use `ambilm submit` and `ambilm report`.
name: NAME
PATHS
sizes:
  - mini: {model: {layers: 2, width: 64, heads: 4}}
objectives: [nxtuni, nxtpre, mskuni, mskbi, hybuni, hybpre]
set:
  # A masked model predicts token frequencies until it finds a mask's neighbours. These settings hasten that.
  model: {positions: rotary, rotary_base: 100, init_std: 0.07}
  train: {steps: 600, global_batch: 16, precision: fp32, log_every: 5, validate_rows: 0}
  optimizer: {OPTIMIZER, schedule: wsd, warmup: 0.03, decay: 0.3}
  data.workers: 0
evaluations:
  - perplexity: {kind: exact}
  - infill: {gaps: 12}
"""


@pytest.mark.parametrize(("name", "fix"), [("notes.txt", "Choose another"), ("study.yaml", "ambilm submit")])
def test_a_folder_with_other_work_is_left_alone(tmp_path, name, fix):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=fix):
        demo(tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.slow
def test_every_variant_beats_token_frequencies_and_a_second_run_trains_nothing(tmp_path):
    first, second = (command("demo", "--out", tmp_path / "my demo") for _ in range(2))
    assert second.stdout == first.stdout and "starting" not in second.stderr
    perplexity, accuracy = map(float, re.findall(r"(\S+) \(unigram\)", first.stdout))
    corpus = Corpus.open(tmp_path / "my demo/data")  # the whole text, where infilling scores a sample of it
    tokens = np.concatenate([document.tokens for document in corpus.documents("holdout")])
    shares = np.maximum(corpus.unigram(), 1 / corpus.tokens("train"))
    commonest = np.mean(tokens == shares.argmax())
    assert perplexity == pytest.approx(np.exp(-np.log(shares[tokens]).mean()), rel=0.01)
    assert accuracy == pytest.approx(commonest, abs=0.01)
    rows = re.findall(r"^mini +\w+ +(\S+)(?: ± \S+)? +(\S+)(?: ± \S+)?$", first.stdout, re.M)
    assert [float(each) < perplexity / 4 for each, _ in rows if each != "n/a"] == [True] * 4
    assert [float(each) > 2 * commonest for _, each in rows if each != "n/a"] == [True] * 4
    assert "nxtuni leads" in first.stdout and " wins" not in first.stdout
    assert (tmp_path / "my demo/runs/report/overview.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "optimizer"), [("demo-muon", "name: muon, lr: 8e-3"), ("demo", "lr: 3e-3")])
def test_a_demo_that_the_release_began_goes_on_with_its_own_file(tmp_path, name, optimizer):
    paths = f'out: "{tmp_path}/runs"\ndata: "{tmp_path}/data"\n'
    released = RELEASED_STUDY.replace("NAME", name).replace("OPTIMIZER", optimizer).replace("PATHS\n", paths)
    (tmp_path / "study.yaml").write_text(released)
    _claim(tmp_path / "study.yaml", "today's study", paths)
    assert (tmp_path / "study.yaml").read_text() == released
    (tmp_path / "study.yaml").write_text(released.replace("600", "6000"))
    with pytest.raises(UserError, match="ambilm submit"):
        _claim(tmp_path / "study.yaml", "today's study", paths)
