"""ScienceWorld, played in its own Java simulator."""
