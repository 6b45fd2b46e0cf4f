"""Keras's `fit` under a plan: `KERAS_BACKEND=jax python with_keras.py`, or with torch."""

from pathlib import Path

import digits
import keras

import lrplan.keras

keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(64, "relu", name="body"), keras.layers.Dense(10, name="head")]
model = keras.Sequential([keras.Input((64,)), *layers])
optimizer = lrplan.keras.optimizer(model, Path(__file__).with_name("digits.yaml"), total=200)
print(optimizer.run)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(
    digits.IMAGES, digits.LABELS, 64, epochs=10, callbacks=[lrplan.keras.LogRates()], verbose=2
)
digits.report(model.predict(digits.TEST_IMAGES, verbose=0))
