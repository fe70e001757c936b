"""Direct convolution, for any stride, dilation and number of channels."""
