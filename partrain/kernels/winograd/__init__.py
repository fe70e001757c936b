"""Winograd convolution: transform each tile, do one matrix product per point, and transform back.

With d an input patch, g a kernel and e a tile's output gradient, and each transform applied to both axes:

    output = Aᵀ Σ (G g) ⊙ (Bᵀ d)      input gradient = B Σ (G g) ⊙ (A e)      weight gradient = Gᵀ Σ (A e) ⊙ (Bᵀ d)
"""
