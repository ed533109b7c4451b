"""Dispatch and combine as sequences of stages, and the scheduling of those on streams.

Each is a generator that yields after sending a burst of rounds. Resuming it receives those, and
sends the next burst if there is one. So one piece of code serves whole, asynchronous and split
calls.
"""
