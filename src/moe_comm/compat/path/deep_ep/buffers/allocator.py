from moe_comm.compat.redundant import BufferAllocator

__all__ = ["BufferAllocator"]
