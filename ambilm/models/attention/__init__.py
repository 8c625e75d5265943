"""The visibility rule of `Example` as attention kernels, with positions and a key-value cache."""
