"""Files in every format that the readers take, each written by that format's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from pyarrow import ipc

AWKWARD = [*"ab ,;|\"'\\{}[]é北🙂\u2028\x85\x0c", "\n", "007", "NaN", "null", "1e5", "text", "</s>", '""']


def tar_of(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def zip_of(members: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet_of(columns: Mapping[str, list]) -> bytes:
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer, row_group_size=3)
    return buffer.getvalue()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def save_somehow(texts: list[str], rng: random.Random) -> tuple[str, bytes]:
    """A random format, dialect, encoding and wrapping, each written by its own library."""
    kind, field = rng.choice(["jsonl", "json", "csv", "tsv", "parquet"]), rng.choice(["text", "Text", "TEXT"])
    rows = [{"id": str(number), field: text} for number, text in enumerate(texts)]
    if kind == "jsonl":
        escape = rng.random() < 0.5
        content = "".join(json.dumps(row, ensure_ascii=escape) + rng.choice(["\n", "\n\n"]) for row in rows)
    elif kind == "json":
        content = json.dumps(rows, indent=rng.choice([None, 2]), ensure_ascii=False)
    elif kind != "parquet":
        buffer, columns = io.StringIO(), rng.choice([["id", field], [field, "id"], [field]])
        separator = "\t" if kind == "tsv" else rng.choice(",;|\t")
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(buffer, delimiter=separator, quoting=quoting, lineterminator="\n")
        buffer.write(rng.choice(["", "My export\n\n", f"sep={separator}\n"]))
        writer.writerow(columns)
        for row in rows:
            writer.writerow([row[column] for column in columns])
            buffer.write(rng.choice(["", "", "\n", separator * (len(columns) - 1) + "\n"]))
        content = buffer.getvalue()
    if kind == "parquet":
        data = parquet_of({name: [row[name] for row in rows] for name in rows[0]})
    else:
        content = content.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        data = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
    name = f"a b.{rng.choice([kind, kind.upper()])}"
    if kind in ("jsonl", "json", "parquet"):
        name = rng.choice([name, "data.json", "data.txt", "data"])
    for wrapper in rng.choices([*COMPRESSORS, "tar", "zip"], k=rng.randint(0, 2)):
        archive = {"tar": tar_of, "zip": zip_of}.get(wrapper)
        data = archive({f"folder/{name}": data}) if archive else COMPRESSORS[wrapper](data)
        name += rng.choice([f".{wrapper}", f".{wrapper}", ""])
    return name, data


def arrow_of(table: pa.Table, new=ipc.new_stream) -> bytes:
    buffer = io.BytesIO()
    with new(buffer, table.schema) as writer:
        writer.write_table(table)
    return buffer.getvalue()
