"""Dispatch and combine as sequences of stages, and the scheduling of those on streams.

Each is a generator that yields after every send. Resuming it receives that message, and sends the
next round's if there is one. So one piece of code serves whole, asynchronous and split calls.
"""
