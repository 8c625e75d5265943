"""The typed records that ambilm stores, and the locations of the data that they name."""
