"""Each command of the command line has a module here, with a `run` function."""
