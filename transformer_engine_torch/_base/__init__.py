"""What all the rest stands on: formats, argument checks, settings, the extension and private torch."""
