"""Code generation, shared memory, scheduling and worker processes. Nothing here depends on layers or models."""
