"""Getting batches onto a GPU: by a copy, or straight from storage."""
