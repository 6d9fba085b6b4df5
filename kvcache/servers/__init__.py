"""Test a running server's cache from outside, by what it answers and how long it takes."""
