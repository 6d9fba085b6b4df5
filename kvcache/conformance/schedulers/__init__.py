"""The oracle's protocol for whole engines: submit a request, cancel one, run one tick.

`adapter` is what you write and `oracle` is what it calls, which is made of `streams` and `model`.
`host` runs operations on them in the engine's process, and `scenarios` chooses the operations.
"""
