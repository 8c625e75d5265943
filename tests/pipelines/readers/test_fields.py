import pytest

from ambilm.errors import UserError
from ambilm.pipelines.readers.fields import count, numbers


def column(*texts):
    return numbers([(f"line {line}", text) for line, text in enumerate(texts, 1)])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (("2.5", "1,250.5", "1,250,000", "1.250"), [2.5, 1250.5, 1_250_000, 1.25]),
        (("2,5", "1.250,5", "1.250.000", "1,250"), [2.5, 1250.5, 1_250_000, 1.25]),
        (("−2,5", "1\xa0250,5", "1'250", "1,3E+02"), [-2.5, 1250.5, 1250, 130]),
        (("0,125", "1,250"), [0.125, 1.25]),
    ],
)
def test_a_column_shows_which_mark_is_its_decimal_one(texts, expected):
    assert column(*texts) == expected


@pytest.mark.parametrize("texts", [("2", "1,250"), ("2.5", "1,250"), ("2.5", "2,5"), ("1,250,000", "1,250")])
def test_a_comma_that_could_mean_two_things_is_refused(texts):
    with pytest.raises(UserError, match=r"line 2: .* could mean two things"):
        column(*texts)


@pytest.mark.parametrize(
    "text", ["1300000", "1,300,000", "1.300.000", "1 300 000", "1,3E+06", "1.3M", "1,3 m"]
)
def test_a_count_as_people_write_it(text):
    assert count(text, "here") == 1_300_000


def test_a_comma_in_a_count_marks_thousands_unless_a_suffix_follows():
    assert count("1,300", "here") == 1300
    with pytest.raises(UserError, match="could mean two things"):
        count("1,300B", "here")
