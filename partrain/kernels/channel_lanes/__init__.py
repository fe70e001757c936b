"""Convolution with one channel per lane: scalar inputs times vectors of weights."""
