"""Which runs can be rehearsed, and in what layout. It needs no torch, so a refusal comes at once."""

from ambilm.errors import UserError
from ambilm.runs.config import RunConfig
from ambilm.studies.planning.memory import Hardware, Layout, choose_layout
from ambilm.studies.planning.workload import Workload
from rehearsal import prices
from rehearsal.rows import SEQ_LEN, VOCAB_SIZE


def h100s(ranks: int) -> Hardware:
    return Hardware(ranks, min(ranks, prices.NODE_RANKS), True, prices.MEMORY_GIB)


def layout_to_rehearse(config: RunConfig, ranks: int) -> Layout:
    """Return the layout that `plan` picks, or refuse a run whose time the rehearsal would get wrong."""
    if config.train.precision == "fp32":
        raise UserError("The rehearsal has no price for fp32 products, so it refuses train.precision=fp32.")
    if not config.data.isolate_documents:
        raise UserError(
            "The rehearsal keeps documents apart. For the attention of data.isolate_documents=false, give "
            f"--document-length {SEQ_LEN} in its place."
        )
    workload = Workload(config.model_spec(VOCAB_SIZE, SEQ_LEN), SEQ_LEN, None)
    layout = choose_layout(config, workload, h100s(ranks))
    parallel = layout.parallel
    if parallel.pipeline > 1:
        setting, reason = f"pipeline={parallel.pipeline}", "the rehearsal follows one rank, and so one stage"
    elif parallel.zero > 1:
        setting, reason = f"zero={parallel.zero}", "DeepSpeed overlaps its collectives only on CUDA's streams"
    elif parallel.offload:
        setting, reason = "offload=true", "there is no price for an update on the host"
    else:
        return layout
    raise UserError(
        f"On {ranks} GPUs the run has parallel.{setting}, which cannot be rehearsed: {reason}. "
        "Tensor parallelism and recomputation can."
    )
