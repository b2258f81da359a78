"""File formats: how many samples, where their bytes are, and what the bytes mean."""
