"""Training on several processes. Process 0 runs the command, and each step's batches are sharded over all ranks."""
