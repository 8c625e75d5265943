import re

import numpy as np
import pytest

from ambilm.errors import UserError
from ambilm.pipelines.corpus.corpus import Corpus
from ambilm.studies.demo import demo
from tests.studies.samples import command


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
    assert "nxtuni wins" in first.stdout and "ranks these runs and not the objectives" in first.stdout[-200:]
    assert (tmp_path / "my demo/runs/report/overview.png").read_bytes().startswith(b"\x89PNG")
