"""A prepared corpus: its manifest, its blocks of rows, and checked reads of both."""
