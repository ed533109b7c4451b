"""The sizes and memory formats that the host, the kernels and the ranks agree on."""
