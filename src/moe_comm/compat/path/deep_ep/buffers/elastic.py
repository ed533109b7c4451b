from moe_comm.compat.elastic import ElasticBuffer
from moe_comm.compat.elastic_handle import EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]
