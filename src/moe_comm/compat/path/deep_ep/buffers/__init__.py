from . import elastic, legacy

__all__ = ["elastic", "legacy"]
