"""The recorded program, and the backends that run it."""
