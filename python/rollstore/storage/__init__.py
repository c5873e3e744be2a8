"""Datasets and replay buffers. Nothing here knows of collection, foreign formats or torch."""
