"""`lrplan.keras.optimizer`."""

import weakref
from typing import Any

from lrplan._errors import PlanError, some
from lrplan._plan.plan import PlanSource
from lrplan._run import Request, TotalLike, Units
from lrplan.keras import _segments
from lrplan.keras._axes import told_by_layers
from lrplan.keras._optimizer import KERAS_OPTIONS, PlannedOptimizer, planned_optimizer_of


def optimizer(
    model: Any,
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    monitor: int | None = None,
    **options: Any,
) -> PlannedOptimizer:
    """The plan's optimizer over a built model, for `model.compile`.

    Args:
        model: A Keras model or layer whose weights exist.
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        monitor: Measure every so many updates, from update 0, for `run.stats()` and `LogRates`.
        **options: Keras's own `clipnorm`, `clipvalue`, `global_clipnorm`,
            `gradient_accumulation_steps`, `loss_scale_factor` and `name`.

    Raises:
        PlanError: If the plan has a mistake, the model is not built, or an option is none of those.
    """
    if unknown := [key for key in options if key not in KERAS_OPTIONS]:
        fix = f"Beside the plan it takes: {', '.join(KERAS_OPTIONS)}."
        raise PlanError(f"lrplan.keras.optimizer cannot honour {some(unknown)}", fix)
    # In a loaded model every layer looks named by the user, so its optimizer knows best.
    earlier = planned_optimizer_of(model)
    known = earlier._name_by_variable() if earlier else {}  # noqa: SLF001
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    namings = _segments.namings(model, known, Request.of(plan, total, units))
    planned = PlannedOptimizer(*namings[0], monitor, **options)
    binding = planned._binding  # noqa: SLF001
    binding.model = weakref.ref(model)
    binding.namings = [(controller.era.model, names) for controller, names in namings]
    binding.told = told_by_layers(model, *binding.namings[0])
    planned.build(model.trainable_variables)
    return planned
