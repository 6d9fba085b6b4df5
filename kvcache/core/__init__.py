"""What the public classes do once their arguments are checked.

Every operation plans first, and raises there if it must. Then it applies the plan to all pools,
and that half cannot fail.
"""
