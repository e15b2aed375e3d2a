"""The main job: ranks, work claims, decode workers, encoding, writers and the merge."""
