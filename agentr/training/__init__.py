"""Rows, prefix packing, objectives and the LoRA trainer."""
