"""Chunks that are made again from the files that they came from, such as a model's download, and so need not travel."""
