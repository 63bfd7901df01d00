"""Running a module's own `forward` with its norms, products and residuals fused.

The `forward` is rewritten from its source, so that calling a layer only notes the call. What is noted runs,
fused as far as it goes, before any code that could observe or change a tensor. docs/architecture.md has more.
"""
