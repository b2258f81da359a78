"""The building blocks of stages and formats: plans, lazy values, columns and batches."""
