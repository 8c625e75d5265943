"""One file for each kind of head. Importing them imports no torch."""
