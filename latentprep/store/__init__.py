"""The output folder: names, atomic writes, the index and the manifest."""
