"""Tokenizers, their export from checkpoints, and chat templates."""
