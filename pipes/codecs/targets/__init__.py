"""Masks, boxes and keypoints, which follow the crop of their image."""
