"""The books: which sequence holds which cell. Nothing here touches a key, a value or a state.

Every operation first works out what it will do, and raises there if it must. Then it applies that
to all pools, and this second half never refuses. Start reading at `manager`.
"""
