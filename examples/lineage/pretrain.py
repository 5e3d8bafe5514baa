"""Learns the digits 0 to 4."""

import joblib
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

pixels, digits = load_digits(return_X_y=True)
pixels, digits = pixels[:1500] / 16, digits[:1500]

model = MLPClassifier(learning_rate_init=0.01, random_state=0)
for _ in range(10):
    model.partial_fit(pixels[digits < 5], digits[digits < 5], classes=range(10))
joblib.dump(model, "base.joblib")
