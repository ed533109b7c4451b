"""The nvshmem transport: `intranode` on one node, and `internode` on several."""
