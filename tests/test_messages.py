"""A file that cannot be used gets a message, and paths and secrets are treated as a user would expect."""

import pytest

import ambilm
from ambilm.runs.folder import Run
from tests.evaluation.test_commands import ambilm as command
from tests.studies.samples import make_study, pretend_failed, pretend_trained
from tests.training.runs import small, trained


def test_a_tilde_is_the_home_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    trained(small(corpus), "~/run")
    assert not (tmp_path / "~").exists() and ambilm.load("~/run").stored.run == Run(tmp_path / "run")
    assert ambilm.load_config("~/run/config.yaml").train.steps == 5


@pytest.mark.parametrize("name", ["status", "report"])
def test_a_run_is_not_a_study(tmp_path, name):
    pretend_trained(study := make_study(tmp_path), study.cells[0])
    code, _, err = command(name, study.cells[0].run.path)
    assert code == 2 and "is a single run" in err


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    pretend_trained(study := make_study(tmp_path), study.cells[0])
    (study.folder / "report").touch()
    code, _, err = command("report", tmp_path / "study.yaml")
    problem = f"Cannot write the report to {study.folder / 'report'}: File exists."
    assert (code, err) == (2, f"error: {problem} Name another folder with --out.\n")


def test_resuming_imports_no_module_that_only_the_saved_run_names(tmp_path, monkeypatch):
    pretend_trained(study := make_study(tmp_path), study.cells[0])
    run = study.cells[0].run
    run.config_file.write_text(run.config_file.read_text().replace("name: nxtuni", "name: stranger:Theirs"))
    (tmp_path / "stranger.py").write_text("raise RuntimeError('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "set AMBILM_TRUST=stranger" in command("train", "--out", run.path)[2]
    monkeypatch.setenv("AMBILM_TRUST", "other,stranger")
    assert "it ran" in command("train", "--out", run.path)[2]


def test_no_secret_reaches_the_report_or_a_message(tmp_path):
    url = "https://me:hunter2@localhost/t?sig=SECRET"
    study = make_study(tmp_path, evaluations={"web": {"method": "perplexity", "data": url}})
    pretend_trained(study, study.cells[0])
    pretend_failed(study, study.cells[0], "web", f"ValueError: {url}\n")
    page = ambilm.report(study).page.read_text()
    assert page.count("https://localhost/t") == 2 and "hunter2" not in page and "SECRET" not in page
    with pytest.raises(ambilm.UserError) as refused:
        make_study(tmp_path, set={"train.steps": url})
    assert "hunter2" not in str(refused.value)


def test_a_caller_in_python_is_told_the_keyword(tmp_path):
    with pytest.raises(ambilm.UserError) as refused:
        ambilm.prepare("text.txt", tmp_path, tokenizer="train:300", seq_len=1)
    assert refused.value.__notes__ == ["In Python, --seq-len is `seq_len`."]
