"""Requests to prompts, and tokens to typed events. Python, the terminal and each protocol are views of it."""
