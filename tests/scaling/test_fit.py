"""`ambilm fit` and `ambilm.fit`, on tables as people save them."""

import json
import re
from itertools import product

import pytest

import ambilm
from tests.evaluation.test_commands import ambilm as command
from tests.stats.laws.simulation import SIZES, TOKENS, TRUTH, searched_optimum, true_loss, worth

ROWS = [(int(n), int(d), round(true_loss(TRUTH, n, d), 6)) for n, d in product(SIZES[:4], TOKENS[:4])]
COLUMNS = ("parameters", "tokens", "loss")


def table(row="{0},{1},{2}", header="parameters,tokens,loss", rows=ROWS):
    return "\n".join([header, *(row.format(*each) for each in rows)]) + "\n"


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "points.csv").write_text(text, encoding)
        return tmp_path / "points.csv"

    return write


@pytest.fixture(scope="module")
def clean():
    return ambilm.fit([dict(zip(COLUMNS, row, strict=True)) for row in ROWS])


def test_json_has_the_five_values_at_the_top_and_a_prediction(write):
    code, out, _ = command("fit", write(table()), "--json", "--parameters", "7B", "--tokens", "1.4e11")
    result = json.loads(out)
    assert code == 0 and {name: result[name] for name in TRUTH} == pytest.approx(TRUTH, rel=1e-3)
    low, high = result["prediction"]["intervals"]["loss"]
    assert low < true_loss(TRUTH, 7e9, 1.4e11) < high < low + 1e-3
    assert result["optimum"]["parameters"] == pytest.approx(searched_optimum(TRUTH, 5.4e19)[0], rel=1e-3)


def test_the_text_gives_the_values_and_marks_an_extrapolation(write):
    out = command("fit", write(table()), "--flops", "1e22")[1]
    assert "alpha 0.3500 [" in out and "held out" in out and "counts as 6N" in out
    assert "Predicted at 1e+22 FLOPs (an extrapolation)" in out
    assert f"loss {searched_optimum(TRUTH, 1e22)[1]:.3f} [" in out


def test_objectives_are_fitted_apart_and_compared(write):
    rows = [
        (name, n, d, loss + worse, cost * n * d)
        for name, cost, worse, count in (
            ("causal", 6, 0, 16),
            ("xl", 12, 0, 16),
            ("bad", 6, 2, 16),
            ("few", 6, 0, 8),
        )
        for n, d, loss in ROWS[:count]
    ]
    path = write(table("{0},{1},{2},{3},{4}", "Objective,parameters,tokens,loss,FLOPs", rows))
    result = json.loads(command("fit", path, "--json", "--flops", "1e18")[1], parse_constant=pytest.fail)
    assert result["objectives"]["bad"]["E"] == pytest.approx(3.8, rel=1e-3) and "E" not in result
    assert [each["multiplier"] for each in result["comparisons"]] == [pytest.approx(2), None, None]
    out = command("fit", path)[1]
    for said in (
        "xl needs 2 [",
        "bad levels off short of that",
        "do not cross",
        "That is no verdict: a table has no item scores",
        "Cannot fit few: it needs 3 sizes",
    ):
        assert said in out


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (table(), "utf-8-sig"),
        (table("{0}\t{1}\t{2}", "parameters\ttokens\tloss"), "utf-16"),
        (table("{2}, x, {1:.1e}, {0:.1E}\n", "My runs\n\n Loss, note, TOKENS, Parameters "), "utf-8"),
        (table('"{0:,}","{1:,}",{2}'), "utf-8"),
        (table("{0:.2E};{1:_};{2}", "parameters;tokens;loss").replace(".", ",").replace("_", "."), "utf-8"),
        (table().replace("000000000,", "B,").replace("000000,", " M,"), "utf-8"),
        (table(rows=ROWS[::-1]), "utf-8"),
        (table("{0},{1},{2},é", "parameters,tokens,loss,objective").replace("é", "e\u0301", 1), "utf-8"),
    ],
    ids=["bom", "utf-16 tabs", "untidy", "thousands", "german", "suffixes", "reversed", "accents"],
)
def test_a_table_as_people_save_it_gives_the_clean_result(write, clean, text, encoding):
    assert ambilm.fit(write(text, encoding)) == clean


@pytest.mark.parametrize(
    ("cell", "mix"), [("6B", [(1, 6e9)]), ("75% from 1T and 25% from 1.5e+9", [(0.75, 1e12), (0.25, 1.5e9)])]
)
def test_repeats_are_discounted_and_a_prediction_says_what_data_it_is_for(write, cell, mix):
    def loss(n, d):
        return true_loss(TRUTH, n, sum(worth(share * d, unique, 10) for share, unique in mix))

    rows = [(n, d, loss(n, d), cell) for n, d in product(SIZES[:4], TOKENS)]
    path = write(table("{0},{1},{2},{3}", "parameters,tokens,loss,unique_tokens", rows))
    same = ambilm.fit(path, parameters="7B", tokens="1T")
    assert same["R_star"] == pytest.approx(10, rel=1e-3) and same["prediction"]["unique_tokens"]
    assert same["prediction"]["loss"] == pytest.approx(loss(7e9, 1e12), rel=1e-4)
    out = command("fit", path, "--parameters", "7B", "--tokens", "1T", "--unique-tokens", "2T")[1]
    assert "on a corpus of 2T tokens" in out and f"loss {true_loss(TRUTH, 7e9, 1e12):.3f}" in out


def test_three_sizes_give_no_extrapolated_interval_and_say_what_would(write):
    path = write(table(rows=ROWS[:12]))
    result = ambilm.fit(path, parameters="7B", tokens="3B")
    assert result["prediction"]["intervals"]["loss"] == result["intervals"]["alpha"] == [None, None]
    assert "size" in result["form"]["unchecked"] and None not in result["intervals"]["beta"]
    assert "which needs a fourth size" in command("fit", path, "--parameters", "7B", "--tokens", "3B")[1]


def test_columns_from_python(clean):
    columns = dict(zip(COLUMNS, zip(*ROWS, strict=True), strict=True))
    assert ambilm.fit(columns) == clean == ambilm.fit(pytest.importorskip("pandas").DataFrame(columns))
    with pytest.raises(ambilm.UserError, match="equally long"):
        ambilm.fit(columns | {"loss": [3.0]})
    with pytest.raises(ambilm.UserError, match="is for a file"):
        ambilm.fit(columns, encoding="cp1252")


def test_a_column_that_was_nearly_named_right_is_pointed_out(write):
    err = command("fit", write(table("{0},{1},{2},a", "parameters,tokens,loss,Objectives")))[2]
    assert "'objectives' is not used" in err


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (table(header="size,tokens,loss"), (), "line 1: there is no field 'parameters'"),
        (table(rows=[]), (), "has no rows"),
        (table() + "1e9,1e9,\n", (), "line 18: loss is empty"),
        (table() + "1e9,1e9,nan\n", (), "line 18: loss: 'nan' is not a number"),
        (table() + "1e9,many,3\n", (), "line 18: tokens: 'many' is not a number"),
        (table() + '1e9,1e9,"3,125"\n', (), "line 18: loss.* could mean two things"),
        (table() + '"1,300B",1e9,3\n', (), "line 18: parameters.* could mean two things"),
        (table() + "125.000,1e9,3\n", (), "line 18: parameters is only 125"),
        (table("{0},{1},{2},1e9,2e9", "parameters,tokens,loss,flops,flops"), (), "two columns are called"),
        (table("{0},{1},{2},a", "parameters,tokens,loss,objective") + "1e9,1e9,3,A", (), "line 18.* alike"),
        (table("{0},{1},{2},", "parameters,tokens,loss,objective"), (), "line 2: objective is empty"),
        (table(rows=ROWS[:8]), (), "Cannot fit a law: it needs 3 sizes"),
        (
            table("{0},{1},{2},1T", "parameters,tokens,loss,unique_tokens") + "1e9,1e9,3,",
            (),
            "line 18.* empty",
        ),
        (table("{0},{1},{2},80% from 1T", "parameters,tokens,loss,unique_tokens"), (), "add up to 80.0%"),
        (table("{0},{1},{2},80% of 1T", "parameters,tokens,loss,unique_tokens"), (), "Write a mix as in"),
        (table(), ("--unique-tokens", "1B"), "Add --parameters"),
        (table(), ("--flops", "1e22", "--unique-tokens", "1B"), "do not show what repeats are worth"),
        (table(), ("--parameters", "7B"), "needs a size and tokens"),
        (table(), ("--flops", "-1"), "--flops is -1"),
        (table(), ("--flops", "1e20", "--tokens", "1B", "--parameters", "1B"), "at most two"),
    ],
    ids=lambda each: each[-24:] if isinstance(each, str) else "",
)
def test_bad_input_is_refused_with_its_cause(write, text, flags, cause):
    code, out, err = command("fit", write(text), *flags)
    assert (code, out) == (2, "") and re.search(cause, err), err
