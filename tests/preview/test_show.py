import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ambilm.cli.show import commands
from ambilm.errors import UserError
from ambilm.preview.show import show
from tests.corpora import make_tokenizer
from tests.objectives.test_every_objective import PLAIN

TEXT = "The cat sat on the mat. It purred. Then it slept."


def run(*arguments):
    result = CliRunner().invoke(commands, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_table():
    assert run("nxtuni", "--text", "A B").splitlines() == [
        "nxtuni",
        "slot  input  position  sees  predicts",
        "0     </s>   0         ■··   A",
        "1     A      1         ■■·   B",
        "2     B      2         ■■■   </s>",
        "",
    ]


@pytest.mark.parametrize("name", [*PLAIN, "gpt-bert"])
def test_json_has_a_line_for_each_draw(name):
    lines = [json.loads(line) for line in run(name, "--text", TEXT, "--count", "12", "--json").splitlines()]
    assert len(lines) == 12 and any(line["targets"] for line in lines)
    for line in lines:
        n = len(line["tokens"])
        assert len(line["source"]) == 14 and line["mask_id"] not in line["source"]
        assert len(line["positions"]) == n and [len(row) for row in line["visible"]] == [n] * n
        for target in line["targets"]:
            assert len(target["at"]) == {"token": 1, "sentence": 1, "boundary": 2}[target["head"]]
            assert target["label"] in (*line["source"], 0, 1, 2)


def test_seed_tokenizer_and_settings(tmp_path):
    make_tokenizer().save(tmp_path)
    arguments = ["mskbi", "--text", TEXT, "--tokenizer", str(tmp_path), "--json"]
    first = run(*arguments)
    assert first == run(*arguments) != run(*arguments, "--seed", "1")
    assert json.loads(first)["source"] == make_tokenizer().encode(TEXT).tolist()
    for key in ("mask_rate", "objective.mask_rate"):
        line = json.loads(run(*arguments, "--set", f"{key}=1"))
        assert line["tokens"][1:] == [line["mask_id"]] * len(line["source"])


def test_draws_pass_through_a_schedule(tmp_path):
    path = tmp_path / "switch.yaml"
    phases = "[{objective: gpt2, share: 0.25}, {objective: bert, share: 0.75}]"
    path.write_text(f"objective: {{name: schedule, phases: {phases}}}")
    assert [draw.title()[-1] for draw in show(str(path), TEXT, count=4)] == ["1", "2", "2", "2"]


def test_plot(tmp_path):
    show(["hybpre", "spanbert"], r"It costs $5 or $\frac", plot=tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("hybpr", {}, "Did you mean 'hybpre'"),
        ("absent.yaml", {}, "absent.yaml"),
        ("mixture", {}, "parts"),
        ("bert", {"text": ""}, "0 tokens"),
        ("bert", {"text": "a " * 5000}, "between 1 and 4,096"),
        ("bert", {"text": "\udcff"}, "Unicode"),
        ("bert", {"count": 0}, "--count"),
        ("bert", {"seed": -1}, "--seed"),
        ("bert", {"overrides": {"train.steps": 1}}, "unknown key 'train'"),
        ("bert", {"overrides": {"name": "gpt2"}}, "name the objective itself"),
        ("bert", {"plot": "figure.txt"}, "png"),
        ("bert", {"plot": "absent/figure.png"}, "Cannot write"),
        ("bert", {"plot": "figure.png", "count": 99}, "Lower --count"),
    ],
)
def test_mistakes(name, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        show(name, **{"text": TEXT, **settings})
    assert not list(tmp_path.iterdir())


def test_show_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "ambilm", "show", "xlnet", "--text", TEXT]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "<query>" in result.stdout and " torch\n" not in result.stderr
