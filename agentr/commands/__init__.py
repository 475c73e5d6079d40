"""A file for each command: a short recipe of stages, as the command line and the Python API both run it."""
