"""The commands' work, without their parsing and printing."""
