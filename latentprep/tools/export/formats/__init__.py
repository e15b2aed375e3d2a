"""One module for each format, with the functions of `registry.Format`."""
