"""Any ordinary file to documents or records.

    sources    names to files: folders, globs, brace ranges, URLs
    archives   a file to the files inside it, through any compression
    formats    such a file to rows, by `plain`, `jsonrows`, `tables` or `columnar`
    texts      rows to documents

Nothing is dropped or repaired in silence. A row that cannot be read travels on as `Skipped`, and becomes an
error at the end unless the user allowed skipping.
"""

from ambilm.pipelines.readers.rows import Format, Reading, Record, Skipped, Trace, Unit
from ambilm.pipelines.readers.sources import SourceFile, find_sources
from ambilm.pipelines.readers.texts import read_records, read_source, read_texts

__all__ = [
    "Format",
    "Reading",
    "Record",
    "Skipped",
    "SourceFile",
    "Trace",
    "Unit",
    "find_sources",
    "read_records",
    "read_source",
    "read_texts",
]
