"""What every stage and format is made of: plans, lazy values, columns and batches."""
