"""One module for each family: its pipelines, and `describe`, which reads its configs."""
