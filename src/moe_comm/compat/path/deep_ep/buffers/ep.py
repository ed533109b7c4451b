from moe_comm.compat.elastic_handle import EPHandle
from moe_comm.compat.ep_buffer import EPBuffer

__all__ = ["EPBuffer", "EPHandle"]
