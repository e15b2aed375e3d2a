"""What every layer needs: errors, hashing, the console and the differences between systems."""
