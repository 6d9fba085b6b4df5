"""Replay the requests that people log, and name what broke their prefixes.

`logs` reads a file into `Chat`s, and `prompts` turns those into a trace. `conversations` finds
the request that each one continues, `edits` says what differs between two, and `lineage` links them
all. `breaks` prices each group of edits, by replaying the traffic as `mending` says that it would
be without that group.
"""
