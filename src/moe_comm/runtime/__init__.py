"""The orchestrator.

`args` checks a call's arguments. `dispatch` and `combine` define its stages and their order.
`launch_plan` turns the stages into launches, and `scheduler` puts those on streams. `engine` joins
these, and is what the packages above use.
"""
