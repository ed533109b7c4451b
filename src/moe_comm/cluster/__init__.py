"""The ranks, and the GPUs, hosts and networks that they run on."""
