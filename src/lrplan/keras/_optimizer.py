"""`lrplan.keras.optimizer`."""

from __future__ import annotations

import json
import types
import weakref
from typing import Any

import keras
import numpy as np
from keras import ops

from lrplan._checkpoints.state import restore
from lrplan._errors import PlanError, some
from lrplan._plan.plan import PlanSource
from lrplan._rates.traced import Rows, rows_at
from lrplan._run import Controller, Era, Request, TotalLike, Units, run_for
from lrplan._updates import rules
from lrplan.keras import _checkpoint
from lrplan.keras._binding import KerasBinding
from lrplan.keras._names import describe

_KERAS_OPTIONS = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "gradient_accumulation_steps",
    "loss_scale_factor",
    "name",
)
_ARRAYS = types.SimpleNamespace(
    **{
        name: getattr(ops, name) for name in ("sqrt", "where", "minimum", "maximum", "expm1", "log")
    },
    norm=lambda x: ops.sqrt(ops.sum(x * x)),
)


def optimizer(
    model: Any,
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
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
        **options: Keras's own `clipnorm`, `clipvalue`, `global_clipnorm`,
            `gradient_accumulation_steps`, `loss_scale_factor` and `name`.

    Raises:
        PlanError: If the plan has a mistake, the model is not built, or an option is none of those.
    """
    if unknown := [key for key in options if key not in _KERAS_OPTIONS]:
        fix = f"Beside the plan it takes: {', '.join(_KERAS_OPTIONS)}."
        raise PlanError(f"lrplan.keras.optimizer cannot honour {some(unknown)}", fix)
    # In a loaded model every layer looks named by the user, so its optimizer knows best.
    earlier = planned_optimizer_of(model)
    described, variables = describe(model, earlier._name_by_variable() if earlier else {})  # noqa: SLF001
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    controller = Controller.start(Request.of(plan, total, units), described)
    name_of = {id(variable): name for name, variable in variables.items()}
    planned = PlannedOptimizer(
        controller, [name_of[id(v)] for v in model.trainable_variables], **options
    )
    planned.build(model.trainable_variables)
    planned._binding.model = weakref.ref(model)  # noqa: SLF001
    return planned


def planned_optimizer_of(model: Any) -> PlannedOptimizer | None:
    found = getattr(model, "optimizer", None)
    found = getattr(found, "inner_optimizer", found)
    return found if isinstance(found, PlannedOptimizer) else None


@keras.saving.register_keras_serializable("lrplan")
class PlannedOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    def __init__(self, controller: Controller, names: list[str], **options: Any) -> None:
        if keras.backend.backend() not in ("jax", "torch"):
            fix = "Set KERAS_BACKEND to jax or torch."
            raise PlanError(f"the {keras.backend.backend()} backend is not supported", fix)
        # A callable keeps Keras from storing a rate of its own.
        super().__init__(learning_rate=lambda: self.learning_rate, **options)
        self.run = run_for(controller)
        self._binding = KerasBinding(self, controller, names)

    def build(self, variables: Any) -> None:
        if self.built:
            return
        params, names = self._era.model.by_name, self._binding.names
        if [tuple(v.shape) for v in variables] != [params[name].shape for name in names]:
            raise PlanError(
                "these are not the weights that the plan was bound to", "Bind it again."
            )
        super().build(variables)
        self._step = self.add_variable((), dtype="int32", name="step")
        self._counts = self.add_variable((len(names),), dtype="int32", name="counts")
        self._factors = self.add_variable((len(names),), "ones", "float32", name="factors")
        self._ratios = self.add_variable((len(names),), "ones", "float32", name="ratios")
        self._keys = rules.moment_names(self._era.optimizer)
        self._moments = [self.add_optimizer_variables(variables, key) for key in self._keys]
        self._binding.controller.binding = self._binding
        self._binding.apply()

    @property
    def _era(self) -> Era:
        return self._binding.controller.era

    def _name_by_variable(self) -> dict[int, str]:
        return dict(zip(map(id, self._trainable_variables), self._binding.names, strict=False))

    def _rows(self) -> Rows:
        step, era = self._step.value, self._era
        if keras.backend.backend() == "jax":
            return rows_at(era, self._binding.names, step)
        on_the_host = rows_at(era, self._binding.names, np.array([int(step)]))
        return keras.tree.map_structure(ops.convert_to_tensor, _as_float32(on_the_host))  # type: ignore[no-any-return]

    @property
    def learning_rate(self) -> Any:
        """The highest rate of the next update."""
        rows = self._rows()
        return ops.max(ops.where(rows.training, rows.rates * self._factors.value, 0.0))

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        raise PlanError(
            "the plan decides this optimizer's rates",
            "Remove LearningRateScheduler and ReduceLROnPlateau. In a callback, use "
            "self.model.optimizer.run: set_lr(value), scale(factor), observe(metric) or "
            "change(plan).",
        )

    def _may_be_frozen(self, variables: Any) -> dict[int, int]:
        """The row of each that the plan freezes at some time, by its place in the list."""
        era, names = self._era, self._binding.names
        rows = enumerate(map(self._get_variable_index, variables))
        return {at: row for at, row in rows if not era.group_of(names[row]).always_trains}

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Keras applies a constraint after every update, but frozen means bit-identical."""
        constrained = [v for v in self._trainable_variables if v.constraint is not None]
        rows = self._may_be_frozen(constrained)
        training = self._rows().training if rows else ()
        before = {at: ops.copy(constrained[at].value) for at in rows}
        super().apply(grads, trainable_variables)
        for at, row in rows.items():
            constrained[at].assign(ops.where(training[row], constrained[at].value, before[at]))

    def _backend_apply_gradients(self, grads: Any, variables: Any) -> None:
        grads = list(grads)
        if self.global_clipnorm and (rows := self._may_be_frozen(variables)):
            training = self._rows().training
            for at, row in rows.items():
                grads[at] = ops.where(training[row], grads[at], ops.zeros_like(grads[at]))
        super()._backend_apply_gradients(grads, variables)

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        era, rows, names = self._era, self._rows(), self._binding.names
        planned = era.optimizer
        options = planned.__dict__ | {key: ops.reshape(v, ()) for key, v in rows.options.items()}
        debias = rules.debiasing(
            planned, options, ops.cast(self._counts.value + 1, "float32"), _ARRAYS
        )
        rates, ratios = rows.rates * self._factors.value, list(ops.unstack(self._ratios.value))
        reached = np.zeros(len(names), bool)
        for grad, variable in zip(grads, variables, strict=True):
            row = self._get_variable_index(variable)
            group = era.group_of(names[row])
            if not group.ever_trains:
                continue
            reached[row] = True
            decay = rows.decays[row] if group.has_decay else None
            trusts = [(None, group.trust)] if group.trust else []
            args = rules.UpdateArgs(rates[row], decay, [each[row] for each in debias], trusts)
            slots = {key: each[row] for key, each in zip(self._keys, self._moments, strict=True)}
            weight = _widened(variable.value)
            moments = {key: _widened(slot.value) for key, slot in slots.items()}
            change, moments, ratio = rules.update(
                group.optimizer, options, args, weight, _widened(grad), moments, _ARRAYS
            )
            new = [(variable, weight + change), *((slots[key], moments[key]) for key in slots)]
            for slot, value in new:
                value = ops.cast(value, slot.dtype)
                if not group.always_trains:
                    value = ops.where(rows.training[row], value, slot.value)
                slot.assign(value)
            if ratio is not None:
                ratios[row] = ops.cast(ratio, "float32")
        moved = ops.logical_and(rows.training, reached)
        self._ratios.assign(ops.where(moved, ops.stack(ratios), self._ratios.value))
        self._counts.assign_add(ops.cast(moved, "int32"))
        self._step.assign_add(1)

    def get_config(self) -> dict[str, Any]:
        options = {key: getattr(self, key) for key in _KERAS_OPTIONS}
        return {
            "run": json.dumps(self.run.state_dict()),
            "names": list(self._binding.names),
            **options,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> PlannedOptimizer:
        options = dict(config)
        return cls(Controller(restore(json.loads(options.pop("run")))), **options)

    def save_own_variables(self, store: Any) -> None:
        _checkpoint.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        _checkpoint.load(self, store)


def _widened(array: Any) -> Any:
    is_wide = keras.backend.standardize_dtype(array.dtype) == "float64"
    return array if is_wide else ops.cast(array, "float32")


def _as_float32(rows: Rows) -> Any:
    return keras.tree.map_structure(lambda a: a if a.dtype == bool else a.astype("float32"), rows)
