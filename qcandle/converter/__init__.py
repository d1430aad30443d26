"""Checkpoints and model files to GGUF."""
