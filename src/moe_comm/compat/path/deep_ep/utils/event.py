from moe_comm.compat.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
