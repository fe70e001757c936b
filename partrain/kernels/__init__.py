"""What ops emit their code with: memory layouts, lazy tensors, matrix products, convolutions and reductions."""
