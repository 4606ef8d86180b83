"""Files that hold models: a plain model file, or a bundle of several."""
