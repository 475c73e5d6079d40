"""Training on several processes, by torch's DDP or FSDP2. The launcher starts and watches them.

Process 0 runs the command. The others repeat each call to its trainer, on their own share of the rows.
"""
