"""What the tests share: sample data, writers of other formats, and servers."""
