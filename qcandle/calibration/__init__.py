"""Quantizing with knowledge of what each matrix is fed: importance matrices, error compensation, size budgets."""
