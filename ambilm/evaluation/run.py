"""Running an evaluation. The command line, Python and a study's jobs all come through here."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ambilm.errors import AmbilmError, UserError
from ambilm.evaluation.base import Evaluation
from ambilm.evaluation.identity import identify_items, source_of_items
from ambilm.evaluation.provenance import provenance_for
from ambilm.evaluation.storing import check_replaces, make_result, store_result
from ambilm.inference.methods import abilities_of
from ambilm.processes.collector import collector_paused
from ambilm.records.result import ResultDict

if TYPE_CHECKING:
    from ambilm.inference.model import LanguageModel


def evaluate(model: "str | Path | LanguageModel", config: Evaluation, *, nproc: int = 1) -> ResultDict:
    """Score a model, store the result in its run and in MLflow, and return it.

    `model` is a run, a checkpoint, a Hugging Face name or folder, or what `load` returned. With `nproc`,
    start that many ranks on this machine. Under torchrun or srun, call it on every rank.
    """
    from ambilm.distributed.launch import is_main_rank, launch

    if nproc > 1 and not isinstance(model, str | Path):
        fix = "Give its path instead."
        raise UserError(f"A loaded model lives in this process alone, so it cannot go with nproc. {fix}")
    try:
        return launch(partial(_evaluate_on_rank, model, config), nproc)
    except AmbilmError as error:
        error.told |= not is_main_rank()  # every rank comes to the same refusal, and rank 0 prints it
        raise


def _evaluate_on_rank(model: "str | Path | LanguageModel", config: Evaluation) -> ResultDict:
    """An unsuitable model and bad inputs are refused before torch is imported and the weights are read."""
    from ambilm.runs.stored_model import open_model

    stored = open_model(model) if isinstance(model, str | Path) else model.stored
    assert stored, "`stored` is None only for the model inside a Predictor, which is private"
    if refusal := config.refusal(abilities_of(stored, config.needs_token_head)):
        raise UserError(refusal)
    made = provenance_for(stored, config)
    check_replaces(stored, config, made)
    inputs = config.read_for(stored)
    source = source_of_items(config, made, inputs)

    with collector_paused():
        from ambilm.inference.model import current_world, load_stored
        from ambilm.models.fast.tf32 import tf32_products

    trained_on = current_world().on_rank0(lambda: config.find_trained_on(stored, inputs))
    tf32 = config.fast_paths is not False and current_world().device.type == "cuda"
    with tf32_products(tf32):  # while loading too, so that the attention that is checked is the one that runs
        if isinstance(model, str | Path):
            model = load_stored(stored, config.precision, config.fast_paths, config.needs_token_head)
        else:
            _check_loaded(model, config)
        scores, dtype = config.score_sweep(model, inputs), str(model.dtype).removeprefix("torch.")
    if tf32 and dtype == "float32":
        dtype = "tensorfloat32"
    scores = identify_items(trained_on.stated_in(scores) if trained_on else scores, source)
    result = make_result(stored, config, made, scores, dtype=dtype)
    if model.world.is_main:
        result = store_result(result, stored)
    return result.as_dict()


def _check_loaded(model: "LanguageModel", config: Evaluation) -> None:
    """Refuse a setting that could only have taken effect in `load`."""
    if "precision" in config.model_fields_set and model.dtype != model.world.dtype(config.precision):
        raise UserError("This model is already loaded in another precision. Give `precision` to `load`.")
    if config.fast_paths != "auto" and config.fast_paths != bool(model.transformer.fast):
        raise UserError("This model is already loaded with other fast paths. Give `fast_paths` to `load`.")
