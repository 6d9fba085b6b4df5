"""Plumbing that every part uses: argument checks, array types, files and memory."""
