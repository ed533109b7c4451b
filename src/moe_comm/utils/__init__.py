"""Helpers that know nothing of experts or ranks."""
