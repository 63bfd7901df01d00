"""Raw operators: each calls one native operator, and neither checks nor differentiates."""
