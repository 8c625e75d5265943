"""`ambilm show`: what an objective makes of a text, as a table or a figure."""
