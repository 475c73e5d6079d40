"""ALFWorld: household tasks in text, played by our own rules over its game files."""
