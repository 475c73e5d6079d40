"""A run, made readable: one HTML file, or one row in the terminal."""
