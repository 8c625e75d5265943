"""The `tiny` preset: what overrides it, what it exports as, and runs that began with its earlier settings."""

import shutil

import pytest

import ambilm
from ambilm.errors import UserError
from ambilm.exporting.target import export_caution
from ambilm.models.parametrisation import embedding_std_of
from ambilm.objectives import OBJECTIVES
from ambilm.runs.folder import Run
from ambilm.runs.presets import load_config, parse_overrides
from ambilm.training.preflight import resolve_config
from tests.training.runs import assert_same_run, trained

RELEASED_TINY = {
    "model": {"layers": 4, "width": 64, "heads": 4, "init_std": 0.07},
    "train": {"steps": 600, "global_batch": 16},
    "optimizer": {"lr": 3e-3, "warmup": 0.1},
}
QUICK = {
    "model.layers": 1,
    "train.steps": 4,
    "train.global_batch": 2,
    "checkpoint.milestones": [2],
    "data.workers": 0,
    "tracking.enabled": False,
}
NAMES = sorted({*OBJECTIVES.names(), "gpt-bert"} - {"mixture", "schedule"})


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.positions": "learned"},
        {"model.positions": "sinusoidal"},
        {"model.positions": "relative"},
        {"model.width": 60},
        {"model.init": "fairseq"},
        {"model.norm_bias": False},
        {"optimizer.name": "adamw"},
        {"optimizer.betas": (0.8, 0.9)},
        {"optimizer.schedule": "cosine"},
        {"optimizer.schedule": "constant"},
        {"optimizer.warmup": 0.9},
        {"optimizer.decay": 0.98},
    ],
    ids=str,
)
def test_a_key_that_undoes_one_of_the_presets_takes_effect(overrides):
    config = load_config("tiny", overrides=overrides)
    for key, value in overrides.items():
        section, name = key.split(".")
        assert getattr(getattr(config, section), name) == value


def test_a_later_preset_undoes_them_too_and_a_users_own_key_is_never_dropped():
    assert load_config("tiny", "fairseq").model.init == "fairseq"
    assert load_config("modernbert-base", overrides={"model.window": None}).model.global_every is None
    for own in ({"model": {"rotary_base": 30}}, {"optimizer": {"decay": 0.5}}):
        with pytest.raises(UserError, match="has no effect"):
            load_config("tiny", own, overrides={"model.positions": "learned", "optimizer.schedule": "linear"})


@pytest.mark.parametrize("objective", NAMES)
def test_it_can_be_exported_under_every_objective_but_xlnet(objective):
    config = load_config("tiny", objective)
    caution = export_caution(config.model_spec(300, 32), config.objective)
    assert (caution is None) == (objective != "xlnet")


def test_a_model_that_cannot_be_exported_says_so_before_it_trains(corpus, tmp_path):
    run = trained(
        load_config("tiny", data=corpus, overrides=QUICK | {"model.norm": "layer"}), tmp_path / "run"
    )
    with pytest.raises(UserError) as refusal:
        ambilm.export(run.path, tmp_path / "exported")
    before_training = (run.logs / "train.log").read_text().partition("Fast paths")[0]
    assert "cannot be exported" in before_training and "model.norm=layer" in before_training
    assert "model.norm=layer" in str(refusal.value)


@pytest.fixture(scope="module")
def released(corpus, tmp_path_factory):
    config = load_config(RELEASED_TINY, "hybpre", data=corpus, overrides=QUICK)
    return trained(config, tmp_path_factory.mktemp("released"))


def test_the_command_that_began_a_run_with_the_earlier_preset_resumes_it(corpus, released, tmp_path):
    run = Run(shutil.copytree(released.path, tmp_path / "run"))
    shutil.rmtree(run.checkpoints / "step-000000004")
    trained(load_config("tiny", "hybpre", data=corpus, overrides=QUICK), run.path)
    assert_same_run(run, released)
    assert "keeps the settings that it had" in (run.logs / "train.log").read_text()


@pytest.mark.parametrize("key", ["optimizer.name=muon", "model.positions=rotary", "optimizer.lr=8e-3"])
def test_a_setting_that_the_user_asks_for_is_not_taken_for_the_presets(corpus, released, key):
    config = load_config("tiny", "hybpre", data=corpus, overrides=QUICK | parse_overrides([key]))
    with pytest.raises(UserError, match="was started with other settings"):
        resolve_config(config, released, 1)


def test_a_fork_keeps_the_earlier_preset_and_a_new_run_from_its_weights_only_the_model(
    corpus, released, tmp_path
):
    def settings(**start):
        config = load_config("tiny", "hybpre", start, data=corpus, overrides=QUICK)
        resolved = resolve_config(config, Run(tmp_path / "new"), 1).config
        return resolved.model.positions, resolved.optimizer.name

    assert settings(fork_from=str(released.checkpoints / "step-000000002")) == ("sinusoidal", "adamw")
    assert settings(init_from=str(released.path)) == ("sinusoidal", "muon")
    assert settings() == ("rotary", "muon")


def test_a_job_that_the_release_queued_draws_the_weights_that_it_would_have(corpus, tmp_path):
    today = load_config("355m", data=corpus, overrides=QUICK).model_dump(mode="json")
    queued = today | {
        "model": {key: value for key, value in today["model"].items() if key != "embedding_std"}
    }
    for values, std in ((queued, 0.02), (today, 0.02 * (768 / 1024) ** 0.5)):
        spec = resolve_config(load_config(values), Run(tmp_path / "run"), 1).spec
        assert embedding_std_of(spec.config) == pytest.approx(std)
