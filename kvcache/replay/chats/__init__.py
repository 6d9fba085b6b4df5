"""Replay the requests that people log, and name what broke their prefixes.

`logs` reads a file into `Chat`s, and `prompts` turns those into a trace. `lineage` finds the
request that each one continues, and `edits` says what differs between the two. `breaks` prices each
kind of edit, by replaying the traffic as `mending` says that it would be without that kind.
"""
