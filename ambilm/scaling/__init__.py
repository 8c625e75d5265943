"""`ambilm fit`: the scaling laws of a table of runs that a user brings."""
