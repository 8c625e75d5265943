"""Which verdicts a study's design cannot earn, as `plan` says before anything is spent."""

import json
from dataclasses import asdict

import pytest

from ambilm.cli.study_text import describe_plan
from ambilm.errors import UserError
from ambilm.studies.design import Side, measured_costs, obstacles_between, unchecked_laws, unearned_verdicts
from ambilm.studies.planning.plan import plan
from ambilm.studies.study import read_difference
from tests.studies.samples import make_cluster, make_study, pretend_trained, size

RATES = {"optimizer.lr": [1e-3, 2e-3]}
MASKS = {"objective.mask_rate": [0.3, 0.4]}
SIZES = {"s": size(16), "m": size(32)}
EXACT = {"method": "perplexity", "kind": "exact"}
OBJECTIVES = {
    **{name: name for name in ("nxtuni", "hybuni", "hybpre", "mskbi")},
    "own-rate": ["hybuni", {"optimizer.lr": 0.01}],
    "mask20": {"objective": {"name": "hybuni", "mask_rate": 0.2}},
}


def test_one_seed_earns_nothing_and_plan_gives_the_price_of_a_second(tmp_path):
    def planned(seeds):
        keys = {"sizes": SIZES, "objectives": ["nxtuni", "mskbi", "hybuni"], "seeds": seeds}
        study = make_study(tmp_path, **keys, evaluations={"exact": EXACT, "infill": {}})
        return plan(study, make_cluster(gpus_per_node=1, peak_tflops=1e-6, utilisation=0.5))

    before, after = planned({"s": [0, 1]}), planned([0, 1])
    (unearned,) = before.unearned
    assert (unearned.scale, unearned.evaluations) == ("m", ["exact", "infill"])
    assert unearned.pairs == [("nxtuni", "hybuni"), ("mskbi", "hybuni")]
    assert list(before.differences["sizes"]) == list(after.differences["sizes"])
    added = [run for run in after.runs if run.name not in {each.name for each in before.runs}]
    assert unearned.obstacle.runs == len(added) == 3 and not after.unearned
    assert unearned.obstacle.gpu_hours == pytest.approx(sum(run.gpu_hours for run in added))
    assert "At m, on exact, infill: With one seed at m" in describe_plan(before)
    assert "Give m a second seed. That takes 3 more runs, or about" in describe_plan(before)
    assert json.loads(json.dumps(asdict(before)))["unearned"][0]["obstacle"]["cause"] == "seeds"


@pytest.mark.parametrize(
    ("search", "by", "pair", "reason"),
    [
        (RATES, None, ("nxtuni", "hybuni"), None),
        (RATES, "infill", ("hybpre", "hybuni"), None),
        (RATES | MASKS, "perplexity", ("nxtuni", "hybuni"), None),
        (
            RATES,
            "infill",
            ("nxtuni", "hybuni"),
            "hybuni are chosen by infill, and those of nxtuni by the valid",
        ),
        (
            RATES,
            "perplexity",
            ("mskbi", "hybuni"),
            "by perplexity (scored by a within-word pseudo-likelihood)",
        ),
        (MASKS, "infill", ("nxtuni", "hybuni"), "hybuni is tuned and nxtuni is not"),
        (MASKS, "infill", ("nxtuni", "mask20"), None),
        (RATES, None, ("nxtuni", "own-rate"), "optimizer.lr is tuned for nxtuni and not for own-rate"),
        (RATES | MASKS, "infill", ("mask20", "mskbi"), "mask_rate is tuned for mskbi and not for mask20"),
    ],
)
def test_sides_must_be_tuned_alike(tmp_path, search, by, pair, reason):
    study = make_study(tmp_path, objectives=OBJECTIVES, seeds=[0, 1], tune={"search": search, "by": by})
    first, second = (Side("s", objective) for objective in pair)
    found = obstacles_between(study, first, second, {})
    assert [each.cause for each in found] == (["tuning"] if reason else [])
    assert all(reason in str(each) for each in found)
    assert found == obstacles_between(study, second, first, {})


def test_an_ending_that_nothing_can_tune_does_not_compete(tmp_path):
    keys = {"objectives": "hybuni", "endings": {"hybuni": ["mskbi"]}, "set": {"optimizer.schedule": "wsd"}}
    study = make_study(
        tmp_path, **keys, seeds=[0, 1], evaluations="infill", tune={"search": MASKS, "by": EXACT}
    )
    (unearned,) = plan(study).unearned
    assert unearned.obstacle.reason == "No trial chose objective.mask_rate for hybuni-then-mskbi."


def test_objectives_that_are_scored_in_different_ways_are_named(tmp_path):
    objectives = ["nxtuni", "mskbi", "hybuni", "fim"]
    study = make_study(tmp_path, objectives=objectives, seeds=[0, 1], evaluations=["perplexity", "infill"])
    assert {each.evaluations[0]: each.pairs for each in plan(study).unearned} == {
        "perplexity": [("nxtuni", "mskbi"), ("mskbi", "hybuni"), ("mskbi", "fim")],
        "infill": [("mskbi", "fim"), ("hybuni", "fim")],
    }


def test_one_seed_at_one_size_rules_out_the_verdict_between_the_best_sizes(tmp_path):
    keys = {"sizes": SIZES, "objectives": ["nxtuni", "hybuni"], "set": {"train": {"global_batch": 4}}}
    study = make_study(tmp_path, **keys, seeds={"s": [0, 1]}, budgets=[1e12], evaluations="perplexity")
    assert [each.scale for each in unearned_verdicts(study, {})] == [
        "m (1e12 FLOPs)",
        "1e12 FLOPs with each objective at its best size",
    ]


@pytest.mark.parametrize(
    ("search", "widen", "barred"),
    [
        (RATES, 0, True),
        (RATES, 1, False),
        ({"optimizer.lr": [1e-3, 2e-3, 4e-3]}, 0, False),
        ({"optimizer.weight_decay": [0, 0.1]}, 0, False),
        ({"train.global_batch": [2, 4]}, 0, False),
    ],
)
def test_a_grid_that_is_all_edges_earns_nothing(tmp_path, search, widen, barred):
    keys = {"objectives": ["nxtuni", "hybuni"], "seeds": [0, 1], "evaluations": "perplexity"}
    study = make_study(tmp_path, **keys, tune={"search": search, "widen": widen})
    reasons = [each.obstacle.reason for each in unearned_verdicts(study, {})]
    assert ["every choice is at an edge" in reason for reason in reasons] == [True] * barred


def test_a_pseudo_likelihood_earns_nothing(tmp_path):
    evaluations = {"perplexity": {}, "shown": {"method": "perplexity", "kind": "pseudo"}}
    objectives = ["mskbi", {"mask20": {"objective": {"name": "mskbi", "mask_rate": 0.2}}}]
    study = make_study(tmp_path, objectives=objectives, seeds=[0, 1], evaluations=evaluations)
    (unearned,) = unearned_verdicts(study, {})
    assert (unearned.evaluations, unearned.pairs) == (["shown"], [("mskbi", "mask20")])


def test_the_report_prices_a_seed_by_what_the_first_took(tmp_path):
    study = make_study(tmp_path, objectives=["nxtuni", "hybuni"])
    for cell in study.cells:
        pretend_trained(study, cell)  # ten steps of two seconds
        cell.run.log("nxtuni\n8 × cuda (tensor 1, pipeline 1, data 8, ZeRO 1), bf16")
    costs = measured_costs(read_difference(study))
    (obstacle,) = obstacles_between(study, Side("s", "nxtuni"), Side("s", "hybuni"), costs)
    assert (obstacle.runs, obstacle.flops) == (2, 2e9)
    assert obstacle.gpu_hours == pytest.approx(2 * 20 * 8 / 3600) and "0.089 GPU-hours" in obstacle.price


def test_a_law_needs_four_sizes_and_something_to_measure_luck_by(tmp_path):
    sizes = {f"w{width}": size(width) for width in (8, 16, 24, 32)}
    keys = {"sizes": sizes, "evaluations": {"all": EXACT, "some": EXACT | {"sizes": list(sizes)[:3]}}}
    planned = plan(make_study(tmp_path, **keys, seeds={"w8": [0, 1]}))
    assert planned.unchecked_laws == {"some": "4 sizes, not 3"}
    assert "On some: that takes 4 sizes, not 3." in describe_plan(planned)
    assert unchecked_laws(make_study(tmp_path, **keys))["all"] == "one more size or a second seed"
    with_budgets = make_study(tmp_path, **keys, budgets=[1e12, 2e12], set={"train": {"global_batch": 4}})
    assert unchecked_laws(with_budgets)["all"] == "4 budgets, not 2"
    assert not unchecked_laws(make_study(tmp_path, evaluations="perplexity"))


@pytest.mark.parametrize(
    ("seeds", "message"),
    [
        ({"n": [0]}, "names the size 'n'"),
        ({"s": [1, 1]}, "twice"),
        ({"s": []}, "at least one"),
        ([], "at least one"),
    ],
)
def test_bad_seeds_are_refused(tmp_path, seeds, message):
    with pytest.raises(UserError, match=message):
        make_study(tmp_path, sizes=SIZES, seeds=seeds)
