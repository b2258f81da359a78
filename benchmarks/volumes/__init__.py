"""Patches, windows and augmentation of volumes, beside the libraries that read them."""
