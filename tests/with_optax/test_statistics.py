from helpers import refused

import lrplan.optax


def test_freeze_stats_is_refused():
    with refused("freeze_stats", "use_running_average"):
        lrplan.optax.optimizer({"lr": 1, "freeze_stats": True})
