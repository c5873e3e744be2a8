"""Batches from datasets and replay buffers, and their way to torch."""
