"""Convert an output folder to what another trainer reads, without encoding again."""
