from moe_comm.compat.buffer import Buffer

__all__ = ["Buffer"]
