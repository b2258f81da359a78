"""General helpers that do not depend on pipes, files or batches."""
