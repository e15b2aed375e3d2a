"""`latentprep verify`: check a folder, and set aside what is bad."""
