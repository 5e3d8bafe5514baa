"""Goes on to learn all ten digits."""

import joblib
from sklearn.datasets import load_digits

pixels, digits = load_digits(return_X_y=True)

model = joblib.load("base.joblib")
for _ in range(20):
    model.partial_fit(pixels[:1500] / 16, digits[:1500])
joblib.dump(model, "tuned.joblib")
