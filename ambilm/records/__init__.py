"""What ambilm stores, as typed values. Nothing here imports torch or a user's plugin.

result      an evaluation's or a fine-tuning's result, and its files
item_store  a result's item scores, which are read only on demand
provenance  what a result was made from, and whether it still stands
run         a run's stored config
corpus_id   a corpus that a run read, known by its content
location    a path or a URL
stamp       the format and the version that every record names
migrate     how the records of earlier releases are opened
"""
