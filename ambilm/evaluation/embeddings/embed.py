"""`ambilm embed`: texts to a .npy file with a row for each, in memory that their number does not decide."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ambilm.errors import AmbilmError, UserError
from ambilm.evaluation.embeddings.base import CHUNK_CHARACTERS, EmbeddingSettings, how_embedded
from ambilm.example import Floats
from ambilm.inference.batching import batches, map_across_ranks
from ambilm.inference.embedding import Embedder, unit_vectors
from ambilm.io.atomic import sync
from ambilm.io.progress import Progress, say
from ambilm.models.config import FastSetting, Precision

if TYPE_CHECKING:
    from ambilm.distributed.world import World

_CHARACTERS_PER_TEXT = 64  # what even an empty text costs a chunk, so that no chunk has too many


class EmbedConfig(EmbeddingSettings):
    """The keywords of `embed`."""

    normalize: bool | None = None
    """Scale each embedding to length 1. Unset, only if the model was trained to embed that way."""
    prefix: str | None = None
    """What is put before each text, such as 'query: '. Unset, the model's own default, if it has one."""
    text_field: str | None = None
    """The key or column that holds the text."""
    split: Literal["file", "line", "paragraph"] | None = None
    """What one text is in plain text. Unset, a line."""
    precision: Precision = "fp32"
    """The precision in which the model is loaded. The embeddings are fp32 either way."""
    fast_paths: FastSetting = "auto"
    """As `train.fast_paths`."""


def embed(
    model: str | Path,
    data: str | Path | Iterable[str],
    out: str | Path | None = None,
    *,
    overwrite: bool = False,
    nproc: int = 1,
    **settings: Any,
) -> Floats:
    """[texts, width]: an embedding for each row or line of the file `data`, or for each text of a list.

    With `out` they are streamed to that .npy file, and the result is a read-only memory map of it. `settings`
    are `EmbedConfig`'s. Under torchrun or srun, call it on every rank.
    """
    from ambilm.distributed.launch import is_main_rank, launch

    config = EmbedConfig.parse(settings, "these options")
    source = str(data) if isinstance(data, str | Path) else list(data)
    path = None if out is None else Path(out).expanduser()
    try:
        vectors = launch(partial(_embed_on_rank, model, source, path, overwrite, config), nproc)
    except AmbilmError as error:
        error.told |= not is_main_rank()  # every rank comes to the same refusal
        raise
    return np.load(str(path), mmap_mode="r") if vectors is None else vectors


def _embed_on_rank(
    name: str | Path, source: str | list[str], out: Path | None, overwrite: bool, config: EmbedConfig
) -> Floats | None:
    from ambilm.distributed.launch import is_main_rank
    from ambilm.runs.stored_model import open_model

    if out:
        _check_destination(out, overwrite)
    embedder = Embedder(stored := open_model(name), config)
    texts = _texts(source, config)
    # A first pass, which costs little beside the second, finds a bad row before hours are spent.
    count = blank = 0
    for text in texts():
        count, blank = count + 1, blank + (not text.strip())
    if not count:
        raise UserError("There are no texts to embed.")
    if blank and is_main_rank():
        say(f"warning: {blank:,} of {count:,} texts are blank. Each keeps its row, so that the rest line up.")

    from ambilm.inference.model import load_stored

    model = load_stored(stored, config.precision, config.fast_paths, needs_token_head=False)
    world, prefix = model.world, embedder.prompt("", config.prefix)
    normalize = embedder.recipe.normalize if config.normalize is None else config.normalize

    def chunks() -> Iterator[Floats]:
        sized = batches(texts(), lambda text: len(text) + _CHARACTERS_PER_TEXT, CHUNK_CHARACTERS * world.size)
        with Progress("embedding", count, quiet=not world.is_main) as progress:
            for chunk in sized:
                prompted = [prefix + text for text in chunk]
                vectors = np.array(map_across_ranks(world, prompted, lambda mine: list(work(mine))))
                yield unit_vectors(vectors).astype(np.float32) if normalize else vectors
                progress.advance(len(chunk))
        how_embedded(model, embedder)

    work = partial(embedder.embed, model.transformer)
    if out is None:
        return np.concatenate(list(chunks()))
    _write(out, (count, stored.spec.config.width), chunks(), world)
    return None


def _texts(source: str | list[str], config: EmbedConfig) -> Callable[[], Iterable[str]]:
    """Each call goes through them again."""
    from ambilm.pipelines.readers.texts import read_every_text

    reading = config.model_dump(include={"text_field", "split", "encoding"})
    if isinstance(source, str):
        return lambda: read_every_text(source, **reading)
    if given := [key for key, value in reading.items() if value]:
        raise UserError(f"`{given[0]}` is for reading a file, and these texts are a list. Leave it out.")
    if odd := [index for index, text in enumerate(source) if not isinstance(text, str)]:
        raise UserError(f"Text {odd[0]} of the list is {source[odd[0]]!r:.40}, which is not a string.")
    return lambda: source


def _check_destination(out: Path, overwrite: bool) -> None:
    if out.suffix != ".npy" or out.is_dir():
        raise UserError(
            f"The embeddings are written in numpy's format, so --out must be a .npy file, not {out}."
        )
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Choose another --out, or pass --overwrite.")


def _write(out: Path, shape: tuple[int, int], chunks: Iterator[Floats], world: "World") -> None:
    """Rank 0 appends each chunk to a draft, which becomes `out` only once it is whole."""
    draft, written = out.with_name(f".{out.name}.{uuid.uuid4().hex}"), 0

    def on_rank0(action: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                action()
            except OSError as error:
                raise UserError(f"Cannot write {out}: {error.strerror}.") from None

        world.on_rank0(guarded)

    def begin() -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            cleanup.callback(draft.unlink, missing_ok=True)
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": shape}
            )

    def append(vectors: Floats) -> None:
        with draft.open("ab") as file:
            file.write(vectors.astype("<f4").tobytes())

    with ExitStack() as cleanup:
        on_rank0(begin)
        for vectors in chunks:
            on_rank0(partial(append, vectors))
            written += len(vectors)
        if written != shape[0]:
            raise UserError(
                f"The texts changed while they were read: there were {shape[0]:,}, then {written:,}."
            )
        on_rank0(partial(sync, draft))
        on_rank0(partial(draft.replace, out))
