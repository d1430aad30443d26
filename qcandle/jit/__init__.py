"""Kernels written in Python and compiled by LLVM. Only this package knows LLVM's language or an intrinsic."""
