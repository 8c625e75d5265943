"""What was typed stays as typed, and no file can take long to refuse."""

import pytest

from ambilm import UserError, load_config, load_study
from ambilm.io.yaml import dump_yaml, parse_yaml
from ambilm.runs.presets import parse_overrides


@pytest.mark.parametrize(
    "typed", ["1.10", "007", "1e3", "0x1F", "1_000", "12", "2026-01-31", "12:00:00", "no"]
)
def test_a_value_for_a_key_that_wants_text_is_not_retyped(tmp_path, typed):
    overrides = parse_overrides([f"tracking.name={typed}", f"tracking.tags={{{typed}: {typed}}}"])
    tracking = load_config("tiny", overrides=overrides).tracking
    assert (tracking.name, tracking.tags) == (typed, {typed: typed})
    assert parse_yaml(dump_yaml({"key": typed}), "text") == {"key": typed}

    label = typed.replace(":", "")
    (file := tmp_path / "study.yaml").write_text(
        f"{{name: {label}, data: {label}, sizes: [{label}: tiny], objectives: [nxtuni], "
        f"evaluations: {{{label}: {{method: perplexity, text_field: {label}}}}}}}"
    )
    study = load_study(file)
    assert (study.name, study.cells[0].size, study.config.data[0].path) == (label,) * 3
    stored = parse_yaml(dump_yaml(study.jobs[study.cells[0].name, label].inputs()), "text")
    assert str(stored["text_field"]) == study.evaluations[label].config.text_field == label


def test_a_number_is_still_a_number():
    config = load_config("tiny", overrides=parse_overrides(["optimizer.lr=1e-4", "train.steps=1_000"]))
    assert (config.optimizer.lr, config.train.steps) == (0.0001, 1000)
    assert "lr: 0.0001" in dump_yaml(config.model_dump(mode="json"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[&a0 [x]" + "".join(f", &a{i} [{','.join([f'*a{i - 1}'] * 9)}]" for i in range(1, 12)) + "]",
            "100,000 values",
        ),
        ("&a {train: *a}", "holds itself"),
        ("[" * 40 + "]" * 40, "32 levels"),
        ("#" * 300_000, "250,000 characters"),
        ("!!bool maybe", "Bad YAML"),
    ],
    ids=["aliases", "circle", "depth", "length", "tag"],
)
def test_the_limits_of_a_file(text, message):
    with pytest.raises(UserError, match=message):
        parse_yaml(text, "the file")


@pytest.mark.parametrize(
    "line",
    [
        "set: {model.layers: 100000000}",
        "set: {model.width: 100000000}",
        "set: {train.global_batch: 10000000000}",
        "assume: {seq_len: 1000000000}",
        "assume: {vocab_size: 50000000000}",
        f"seeds: {list(range(10_001))}",
    ],
    ids=lambda line: line[:30],
)
def test_the_limits_of_a_study(tmp_path, line):
    (file := tmp_path / "study.yaml").write_text(f"data: none\nsizes: [tiny]\nobjectives: [nxtuni]\n{line}\n")
    with pytest.raises(UserError, match=r"less than or equal to|the limit is"):
        load_study(file)
