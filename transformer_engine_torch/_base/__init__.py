"""The lowest layer: formats, argument checks, settings, the extension and private torch."""
