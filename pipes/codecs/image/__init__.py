"""Images: reading their files, cropping and resizing them, and encoding them for storage."""
