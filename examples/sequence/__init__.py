"""Grapheme-to-phoneme conversion: a convolutional sequence-to-sequence model with a Noam schedule."""
