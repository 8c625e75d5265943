"""Read users' files as documents (strings) or as records (named fields). The path that the data takes:

    sources    expands folders, globs, URLs and the ranges in `braces` into a list of files
    streams    fetches a file's bytes and decompresses them
    archives   opens zip and tar, and passes on each file inside
    formats    picks the parser for a file: `plain`, `jsonrows`, `tables` or `columnar`
    rows       holds the options that parsers take and the rows that they yield
    texts      has the entry points, and turns rows into documents

Nothing is dropped or repaired in silence. A parser yields `Skipped` for a row that it cannot read, and
`texts` raises that as an error unless the user allowed skipping.
"""
