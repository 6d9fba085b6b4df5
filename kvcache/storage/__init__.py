"""The saved form, and the folders and servers that hold it. No sequences and no pools."""
