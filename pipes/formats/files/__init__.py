"""Datasets with one file for each sample: folders of images, and lists of files."""
