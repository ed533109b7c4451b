from . import allocator, elastic, ep, legacy

__all__ = ["allocator", "elastic", "ep", "legacy"]
