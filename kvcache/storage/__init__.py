"""The saved form, the folders and servers that hold it, and their link to the prefix cache."""
