"""Scores the given model on the digits that it has not seen."""

import sys

import joblib
from sklearn.datasets import load_digits

pixels, digits = load_digits(return_X_y=True)

model = joblib.load(sys.argv[1])
print(f"accuracy: {model.score(pixels[1500:] / 16, digits[1500:]):.3f}")
