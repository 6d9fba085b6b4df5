"""How rows are stored. A format is one class, and one entry in `table`."""
