import keras
import numpy as np
from helpers import refused

import lrplan.keras


def test_a_metric_that_should_rise_needs_its_mode_written():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    optimizer = lrplan.keras.optimizer(model, {"lr": 0.1, "plateau": True})
    model.compile(optimizer, "mse", metrics=[keras.metrics.R2Score(name="r2")])
    x = np.arange(4.0, dtype="float32")[:, None]
    with refused('"r2"', "mode: max"):
        model.fit(x, x, callbacks=[lrplan.keras.LogRates(monitor="r2")], verbose=0)
