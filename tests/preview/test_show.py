import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from typer.testing import CliRunner

from ambilm.cli.data import commands
from ambilm.errors import UserError
from ambilm.preview.show import show
from tests.corpora import make_tokenizer
from tests.objectives.test_every_objective import PLAIN

TEXT = "The cat sat on the mat. It purred. Then it slept."


def run(*arguments):
    result = CliRunner().invoke(commands, ["show", *arguments], catch_exceptions=False)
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
            assert target["label"] in (*line["source"], *line["added_tokens"].values(), 0, 1, 2)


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


def test_the_plots_pixels_are_the_attention_pattern(tmp_path):
    """`</s> A B C` is causal, so the dark cells of its grid are the lower triangle."""
    show("nxtuni", "A B C", plot=tmp_path / "figure.png")
    pixels = imread(tmp_path / "figure.png")[..., :3]
    dark, blind = (np.isclose(pixels, to_rgb(shade), atol=0.002).all(-1) for shade in ("#2b6299", "#f0f0f0"))
    top, right = np.flatnonzero(blind.sum(1) > 50)[0], np.flatnonzero(blind.sum(0) > 50)[-1]  # not in text
    left = np.flatnonzero(dark[top + 3]).min()
    centres = ((np.arange(4) + 0.5) * (right - left) / 4).astype(int)
    cells = np.ix_(top + centres, left + centres)
    assert (dark[cells] == np.tri(4, dtype=bool)).all() and (blind[cells] == ~np.tri(4, dtype=bool)).all()


def test_the_plot_spells_each_input_and_target_as_typed(tmp_path):
    with rc_context({"svg.fonttype": "none"}):  # text stays text
        show(["nxtuni", "mskbi"], r"costs $5 $\frac", plot=tmp_path / "figure.svg")
    texts = [node.text for node in ElementTree.parse(tmp_path / "figure.svg").findall(".//{*}text")]
    assert {"nxtuni", "mskbi", "$\\", "→ $\\"} <= set(texts)
    targets = [text for text in texts[: texts.index("nxtuni")] if text.startswith("→")]
    assert targets == ["→ costs", "→ $", "→ 5", "→ $\\", "→ frac", "→ </s>"]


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
