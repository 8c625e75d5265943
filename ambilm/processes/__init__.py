"""Child processes, stop signals and the C allocator."""
