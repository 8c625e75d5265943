"""One optimizer step under DeepSpeed, and the state that ZeRO partitions."""
