"""The public functions, and the autograd functions under them."""
