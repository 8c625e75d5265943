"""Reports on run folders whose results are chosen."""

import csv
import math
import re
from dataclasses import replace

import pytest

from ambilm.errors import UserError
from ambilm.models.parameters import count_parameters
from ambilm.studies.report.figures import overview_figure, scaling_figure
from ambilm.studies.report.findings import analyse
from ambilm.studies.report.inputs import read_scores
from ambilm.studies.report.report import report
from tests.records.samples import store
from tests.studies.samples import (
    command,
    make_study,
    pretend_failed,
    pretend_submitted,
    pretend_trained,
    size,
)

EXPONENTS = {"nxtuni": -0.1, "diffusion": -0.05, "mskbi": -0.2}
KINDS = {
    "nxtuni": ("exact", "perplexity"),
    "diffusion": ("bound", "perplexity_bound"),
    "mskbi": ("within_word", "within_word_pseudo_perplexity"),
}
KEYS = {
    "sizes": {"s_1": size(16), "m": size(32), "l": size(64)},
    "objectives": list(EXPONENTS),
    "seeds": [0, 1],
    "evaluations": ["perplexity"],
}
BROKEN = "l-mskbi-s1"


def parameters(cell):
    return count_parameters(cell.config.model_spec(301, 32))


def perplexity(cell):
    return math.exp(12 * parameters(cell) ** EXPONENTS[cell.objective] * (1.001 if cell.seed else 1 / 1.001))


def evaluated(study, cell, label, kind, metrics, **declared):
    """Without anything `declared`, the result is as the first release stored it."""
    pretend_submitted(study, cell, label)
    declared["evaluation"] = study.evaluations[label].config.registered_name()
    store(cell.run, label, 10, {"kind": kind, "metrics": metrics, **declared})


def findings(study):
    return analyse(read_scores(study), {})


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = make_study(tmp_path_factory.mktemp("report"), **KEYS)
    for cell in study.cells:
        if cell.name == BROKEN:
            pretend_failed(study, cell, "train", "RuntimeError: <b>out of memory</b>\n")
            continue
        pretend_trained(study, cell, flops=6000 * parameters(cell))
        kind, metric = KINDS[cell.objective]
        evaluated(study, cell, "perplexity", kind, {metric: perplexity(cell), f"{metric}_stderr": 0.5})
    return study


@pytest.fixture(scope="module")
def written(study):
    return report(study)


def rows(written, name):
    return list(csv.DictReader(written.page.with_name(name).read_text().splitlines()))


def test_laws_recover_the_exponents_and_have_no_term_for_a_single_token_count(written):
    laws = rows(written, "laws.csv")
    assert [law["objective"] for law in laws] == list(EXPONENTS)
    for law in laws:
        assert not law["alpha_low"] and "a fourth size" in law["no_interval"]
        assert float(law["alpha"]) == pytest.approx(-EXPONENTS[law["objective"]], abs=0.01)
        assert not law["beta"]


def test_the_kinds_of_likelihood_share_no_column_and_no_axis(study, written):
    assert written.table.headings == ["perplexity ↓", "perplexity bound ↓", "within word pseudo perplexity ↓"]
    found, expected = findings(study), [["nxtuni"], ["diffusion"], ["mskbi"]]
    panels = overview_figure(found).axes
    assert [panel.get_legend_handles_labels()[1] for panel in panels] == expected
    assert not panels[0].get_shared_y_axes().joined(panels[0], panels[2])
    panels = scaling_figure(found, found.laws[0]).axes
    assert [panel.get_xlabel() for panel in panels] == ["Parameters", "Training FLOPs"]
    assert all(panel.get_legend_handles_labels()[1] == expected[0] for panel in panels)


def test_a_column_with_scores_at_one_size_has_a_row_for_each_objective(study):
    table = read_scores(study)
    [panel] = overview_figure(analyse(replace(table, scores=table.scores[:2]), {})).axes
    assert [label.get_text() for label in panel.get_yticklabels()] == study.objectives
    assert panel.get_xlabel() == "At s_1"
    mean = sum(map(perplexity, study.cells[:2])) / 2
    assert panel.lines[0].get_xydata().tolist() == [[pytest.approx(mean), 0]]


def test_the_table_has_means_and_intervals_over_seeds(study, written):
    a, b = map(perplexity, study.cells[:2])
    causal, diffusion, masked = rows(written, "table.csv")[:3]
    assert causal["perplexity ↓"] == f"{(a + b) / 2:.2f} ± {12.706 * abs(a - b) / 2:.2f}"
    assert diffusion["perplexity ↓"] == masked["perplexity ↓"] == "n/a"
    latex = written.page.with_name("table.tex").read_text()
    assert rf"s\_1 & nxtuni & {(a + b) / 2:.2f} $\pm$" in latex and latex.isascii()


def test_every_table_says_what_its_plus_or_minus_is(study, written):
    meaning = "is half of the 95% interval over seeds and items"
    assert f"± {meaning}" in written.page.read_text()
    assert rf"$\pm$ {meaning}".replace("%", r"\%") in written.page.with_name("table.tex").read_text()
    assert f"± {meaning}" in command("report", study.folder.parent / "study.yaml").stdout


def test_a_report_can_go_elsewhere_and_then_writes_nothing_in_the_study(study, written, tmp_path):
    def contents():
        return {path: path.stat().st_mtime_ns for path in (study.folder, *study.folder.rglob("*"))}

    before = contents()
    elsewhere = report(study, out=tmp_path / "new" / "folder")
    assert elsewhere.page == tmp_path / "new/folder/index.html" and contents() == before
    assert rows(elsewhere, "table.csv") == rows(written, "table.csv")
    with pytest.raises(UserError, match=r"Cannot write the report to .*index.html/below: .* with --out"):
        report(study, out=elsewhere.page / "below")


def test_a_failed_run_is_shown_as_failed(written):
    assert rows(written, "table.csv")[8]["within word pseudo perplexity ↓"].endswith(
        "(1 of 2 seeds, 1 failed)"
    )
    assert [row["state"] for row in rows(written, "scores.csv") if row["run"] == BROKEN] == [
        "failed",
        "blocked",
    ]
    assert "RuntimeError: &lt;b&gt;out of memory" in written.page.read_text()


def test_the_page_needs_no_other_file(written):
    figures = {file.stem for file in written.files if file.suffix == ".png"}
    assert figures == {"overview", "training"} | {
        f"scaling-perplexity{end}" for end in ("", "-perplexity_bound", "-within_word_pseudo_perplexity")
    }
    assert all(written.page.with_name(f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in figures)
    assert re.findall(r'(?:src|href)="(.{14})', written.page.read_text()) == ["data:image/png"] * 5


def test_results_are_not_passed_off_as_those_of_a_changed_file(study):
    folder = study.folder.parent
    with pytest.raises(UserError, match=r"optimizer.lr=0.0006 \(now 0.1\)"):
        report(make_study(folder, **KEYS, set={"optimizer.lr": 0.1}))
    with pytest.raises(UserError, match="a new label"):
        report(make_study(folder, **KEYS | {"evaluations": {"perplexity": {"limit": 3}}}))
    with pytest.raises(UserError, match=r"train.steps=10 \(now 5\)"):
        report(make_study(folder, **KEYS, set={"train.steps": 5}))


def test_show_picks_metrics_and_results_without_item_scores_get_no_verdict(tmp_path):
    evaluations = {"infill": {"r_bidir": 0, "show": ["accuracy", "recall"]}}
    study = make_study(tmp_path, objectives=["nxtuni", "mskuni", "hybuni"], evaluations=evaluations)
    for cell, accuracy in zip(study.cells[1:], (0.2, 0.3), strict=True):
        pretend_trained(study, cell)
        evaluated(study, cell, "infill", "none", {"accuracy": accuracy, "recall": 0.5, "other": 1})
    table = (written := report(study)).table
    assert table.texts()[0] == ["size", "objective", "infill: accuracy ↑", "infill: recall ↑"]
    assert [row[2] for row in table.texts()[1:]] == ["n/a", "0.200", "0.300"]
    assert not any(each.best for *_, entries in table.rows for each in entries)
    assert written.answers["infill: accuracy"].endswith(
        "no verdict: the result of s-hybuni-s0 has no item scores."
    )


def column_of(folder, metric, *declarations):
    study = make_study(folder, objectives=["nxtuni", "nxtpre"], evaluations=["zeroshot"])
    for cell, value, declared in zip(study.cells, (0.2, 0.3), declarations, strict=True):
        pretend_trained(study, cell)
        evaluated(study, cell, "zeroshot", "exact", {metric: value}, **declared)
    [ranking] = findings(study).by_scale
    return ranking.column, ranking.leader


def declaring(metric, higher, log_scale=False):
    return {"higher_is_better": {metric: higher}, "log_scale": [metric] if log_scale else []}


@pytest.mark.parametrize(
    ("metric", "declared", "fitted", "lowest_is_best"),
    [
        ("brier_score", declaring("brier_score", False), "brier_score", True),
        ("glossary/acc", declaring("glossary/acc", True), "1 − glossary/acc", False),
        ("perplexity_acc", declaring("perplexity_acc", True), "1 − perplexity_acc", False),
        ("ppl", declaring("ppl", False, log_scale=True), "ln ppl", True),
        ("word_perplexity", {}, "ln word_perplexity", True),
        *((name, {}, name, True) for name in ("bits_per_byte", "loss", "rmse")),
        ("acc", {}, "1 − acc", False),
    ],
)
def test_the_direction_is_the_declared_one_and_only_an_old_result_goes_by_its_name(
    tmp_path, metric, declared, fitted, lowest_is_best
):
    column, best = column_of(tmp_path, metric, declared, declared)
    assert (column.loss_name, best) == (fitted, "nxtuni" if lowest_is_best else "nxtpre")


@pytest.mark.parametrize(("higher", "message"), [(None, "Nothing says whether"), (True, "disagree")])
def test_a_column_without_one_direction_is_refused(tmp_path, higher, message):
    with pytest.raises(UserError, match=message):
        column_of(tmp_path, "odd", declaring("odd", False), declaring("odd", higher))


def test_there_is_no_report_before_anything_is_submitted(tmp_path):
    with pytest.raises(UserError, match="Start with `ambilm submit`"):
        report(make_study(tmp_path))
