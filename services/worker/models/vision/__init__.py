"""The vision tower, which turns an image's pixels into the features of its tokens."""
