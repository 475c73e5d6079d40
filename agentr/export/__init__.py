"""Samples to datasets, and datasets and adapters to the Hub."""
