"""What a machine has, and what NVSHMEM can do with it. None of this starts NVSHMEM."""
