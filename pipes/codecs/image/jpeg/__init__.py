"""JPEG files: their layout, decoding all or part of one, and writing one with an index."""
