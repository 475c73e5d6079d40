"""`agentr check`: try an environment and a model before a long run."""
