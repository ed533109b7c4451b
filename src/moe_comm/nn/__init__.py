"""Modules on top of the dispatcher: `MoELayer`, and the experts of Transformers models."""
