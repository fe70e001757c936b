"""Staging: Python code that runs once and emits LLVM IR. Only this package and `compiler` depend on LLVM IR."""
