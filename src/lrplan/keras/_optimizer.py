"""`lrplan.keras.optimizer`."""

from __future__ import annotations

import json
import types
import weakref
from typing import Any

import keras
import numpy as np
from keras import ops

from lrplan._checkpoints.state import damaged, restore
from lrplan._errors import PlanError, some, warn
from lrplan._plan.plan import PlanSource
from lrplan._rates.traced import Rows, rows_at
from lrplan._run import Controller, Era, Request, TotalLike, Units, run_for
from lrplan._updates import interrupts, rules
from lrplan.keras import _checkpoint, _rate, _segments
from lrplan.keras._binding import KerasBinding, is_traced

_KERAS_OPTIONS = (
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "gradient_accumulation_steps",
    "loss_scale_factor",
    "name",
)
_REBIND = (
    "Compile with a new lrplan.keras.optimizer(model, plan); load_weights then brings the run and "
    "its moments along. To thaw layers on the way, freeze them in the plan: `frozen_until`."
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
    known = earlier._name_by_variable() if earlier else {}  # noqa: SLF001
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    namings = _segments.namings(model, known, Request.of(plan, total, units))
    planned = PlannedOptimizer(*namings[0], **options)
    binding = planned._binding  # noqa: SLF001
    binding.model = weakref.ref(model)
    binding.namings = [(controller.era.model, names) for controller, names in namings]
    planned.build(model.trainable_variables)
    return planned


def planned_optimizer_of(model: Any) -> PlannedOptimizer | None:
    found = getattr(model, "optimizer", None)
    found = getattr(found, "inner_optimizer", found)
    return found if isinstance(found, PlannedOptimizer) else None


@keras.saving.register_keras_serializable("lrplan")
class PlannedOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    def __init__(self, controller: Controller, names: list[Any], **options: Any) -> None:
        """`names` has one for each variable that `build` will get; None if it is not bound."""
        if keras.backend.backend() not in ("jax", "torch"):
            fix = "Set KERAS_BACKEND to jax or torch."
            raise PlanError(f"the {keras.backend.backend()} backend is not supported", fix)
        # A callable keeps Keras from storing a rate of its own.
        super().__init__(learning_rate=lambda: self.learning_rate, **options)
        self.run = run_for(controller)
        self._binding = KerasBinding(self, controller, [name for name in names if name])
        self._expected = tuple(names)
        self._applying = False

    def build(self, variables: Any) -> None:
        if self.built:
            return
        params, names = self._era.model.by_name, self._binding.names
        offered = len(variables)
        variables = [v for v, name in zip(variables, self._expected, strict=False) if name]
        shapes = [params[name].shape if name in params else None for name in names]
        if offered != len(self._expected) or [tuple(v.shape) for v in variables] != shapes:
            raise PlanError(
                "these are not the weights that the plan was bound to", "Bind it again."
            )
        super().build(variables)
        self._step = self.add_variable((), dtype="int32", name="step")
        self._counts = self.add_variable((len(names),), dtype="int32", name="counts")
        self._factors = self.add_variable((len(names),), "ones", "float32", name="factors")
        self._ratios = self.add_variable((len(names),), "ones", "float32", name="ratios")
        self._keys = rules.moment_names(self._era.optimizer)
        self._moments = [[self._moment(v, key) for v in variables] for key in self._keys]
        self._binding.attach()
        _checkpoint.load_what_waits(self)

    def _moment(self, variable: Any, key: str) -> Any:
        """In half precision a running mean stalls far from its value, so none is that narrow."""
        if getattr(variable, "overwrite_with_gradient", False):  # float8's scales
            return None
        return self.add_variable(
            variable.shape,
            dtype="float64" if variable.dtype == "float64" else "float32",
            name=f"{variable.path.replace('/', '_')}_{key}",
            layout=getattr(variable, "_layout", None),
        )

    @property
    def variables(self) -> Any:
        # Keras reads this as each epoch begins on JAX, and before it saves or sets a state tree.
        self._binding.catch_up()
        return super().variables

    def set_weights(self, weights: Any) -> None:
        self._binding.catch_up()
        super().set_weights(weights)

    def finalize_variable_values(self, var_list: Any) -> None:
        super().finalize_variable_values(var_list)
        self._binding.end_of_fit()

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
        """The highest rate of the next update. Writing it adjusts the run."""
        if self._applying:
            return None  # Keras asks, only to pass it to `_backend_update_step`
        self._binding.catch_up()
        rows = self._rows()
        rate = ops.max(ops.where(rows.training, rows.rates * self._factors.value, 0.0))
        return rate if is_traced() else _rate.Rate(rate, self._binding)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        _rate.write(self._binding, value)

    def _may_be_frozen(self, variables: Any) -> dict[int, int]:
        """The row of each that the plan freezes at some time, by its place in the list."""
        era, names = self._era, self._binding.names
        rows = enumerate(map(self._get_variable_index, variables))
        return {at: row for at, row in rows if not era.group_of(names[row]).always_trains}

    def _check_variables_are_known(self, variables: Any) -> None:
        known = self._trainable_variables_indices
        if new := [getattr(v, "path", "a tensor") for v in variables if id(v) not in known]:
            raise PlanError(
                f"the plan was bound while the model lacked {some(new)}, or had it frozen", _REBIND
            )

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> tuple[Any, Any]:
        """Keras pairs values with variables by position, which freezing after binding shifts."""
        own, variables = self.variables, self._variables_with(trainable_variables)
        mapping = [
            *zip(variables, trainable_variables, strict=True),
            *zip(own, optimizer_variables, strict=True),
        ]
        with keras.StatelessScope(mapping) as scope:
            self.apply(grads, variables)
        return list(map(scope.get_current_value, variables)), list(
            map(scope.get_current_value, own)
        )

    def _variables_with(self, values: Any) -> Any:
        """The variables that have these values: those that train now, or else all bound ones."""
        bound, model = self._trainable_variables, self._binding.model()
        if model is None:
            choices = [[variable for variable in bound if variable.trainable]]
        else:
            choices = [model.trainable_variables, bound]
        for variables in choices:
            if [tuple(v.shape) for v in variables] == [tuple(value.shape) for value in values]:
                return variables
        raise PlanError("the weights that train are not those that the plan was bound to", _REBIND)

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """Keras constrains or overwrites some variables itself, but frozen means bit-identical."""
        variables = self._trainable_variables
        if trainable_variables is not None:
            self.build(variables := list(trainable_variables))
            self._check_variables_are_known(variables)
        self._binding.catch_up()
        written = [
            variable
            for variable in variables
            if variable.constraint is not None or variable.overwrite_with_gradient
        ]
        rows = self._may_be_frozen(written)
        training = self._rows().training if rows else ()
        before = {at: ops.copy(written[at].value) for at in rows}
        with interrupts.held_back():
            self._applying = True
            try:
                super().apply(grads, trainable_variables)
            finally:
                self._applying = False
            for at, row in rows.items():
                written[at].assign(ops.where(training[row], written[at].value, before[at]))

    def _apply_weight_decay(self, variables: Any) -> None:
        if self.weight_decay:
            warn("optimizer.weight_decay has no effect. Give the plan a `weight_decay`.")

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
        options = planned.__dict__ | {key: ops.reshape(v, ()) for key, v in rows.options[0].items()}
        debias = rules.debiasing(
            planned, options, ops.cast(self._counts.value + 1, "float32"), _ARRAYS
        )
        rates, ratios = rows.rates * self._factors.value, list(ops.unstack(self._ratios.value))
        reached = np.zeros(len(names), bool)
        try:
            for grad, variable in zip(grads, variables, strict=True):
                row = self._get_variable_index(variable)
                group = era.group_of(names[row])
                if not group.ever_trains:
                    continue
                decay = rows.decays[row] if group.has_decay else None
                trusts = [(None, group.trust)] if group.trust else []
                args = rules.UpdateArgs(rates[row], decay, [each[row] for each in debias], trusts)
                training = None if group.always_trains else rows.training[row]
                ratio = self._update(row, grad, group.optimizer, options, args, training)
                reached[row] = True
                if ratio is not None:
                    ratios[row] = ops.cast(ratio, "float32")
        except BaseException:
            if reached.any():  # it counts once a weight has moved
                self._count(ops.logical_and(rows.training, reached), ratios)
                self._iterations.assign_add(1)
            raise
        self._count(ops.logical_and(rows.training, reached), ratios)

    def _update(
        self, row: int, grad: Any, planned: Any, options: Any, args: rules.UpdateArgs, training: Any
    ) -> Any:
        """Move one weight, unless `training` is false. Gives its trust ratio, if it has one."""
        variable = self._trainable_variables[row]
        slots = {key: each[row] for key, each in zip(self._keys, self._moments, strict=True)}
        weight, moments = _widened(variable.value), {key: s.value for key, s in slots.items()}
        change, moments, ratio = rules.update(
            planned, options, args, weight, _widened(grad), moments, _ARRAYS
        )
        for slot, value in [(variable, weight + change), *((slots[k], moments[k]) for k in slots)]:
            value = ops.cast(value, slot.dtype)
            slot.assign(value if training is None else ops.where(training, value, slot.value))
        return ratio

    def _count(self, moved: Any, ratios: list[Any]) -> None:
        self._step.assign_add(1)
        self._counts.assign_add(ops.cast(moved, "int32"))
        self._ratios.assign(ops.where(moved, ops.stack(ratios), self._ratios.value))

    def get_config(self) -> dict[str, Any]:
        options = {key: getattr(self, key) for key in _KERAS_OPTIONS}
        return {"run": json.dumps(self.run.state_dict()), "names": self._names_now(), **options}

    def _names_now(self) -> list[Any]:
        """A loaded optimizer is built on what is trainable as the model is saved."""
        if not self.built:
            return list(self._expected)
        name_of, model = self._name_by_variable(), self._binding.model()
        variables = self._trainable_variables if model is None else model.trainable_variables
        return [name_of.get(id(variable)) for variable in variables if variable.trainable]

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> PlannedOptimizer:
        options = dict(config)
        try:
            state, names = json.loads(options.pop("run")), list(options.pop("names"))
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(f"its config cannot be read ({error!r})") from None
        return cls(Controller(restore(state)), names, **options)

    def save_own_variables(self, store: Any) -> None:
        _checkpoint.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        _checkpoint.load(self, store)


def _widened(array: Any) -> Any:
    is_wide = keras.backend.standardize_dtype(array.dtype) == "float64"
    return array if is_wide else ops.cast(array, "float32")


def _as_float32(rows: Rows) -> Any:
    return keras.tree.map_structure(lambda a: a if a.dtype == bool else a.astype("float32"), rows)
