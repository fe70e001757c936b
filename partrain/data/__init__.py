"""Data set loading: one reader per file format, splits, validation of values, and the bundled digits.

`dataset.load_dataset` reads the data of a training run, and `dataset.read_samples` the inputs of a trained model.
"""
