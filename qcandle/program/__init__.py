"""A model as a list of ops, with its inputs, outputs and state. It knows no backend."""
