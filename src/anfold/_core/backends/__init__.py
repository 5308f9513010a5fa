"""One folder for each device, with all that is particular to it."""
