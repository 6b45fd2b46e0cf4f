"""The Keras optimizer that obeys a plan."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from lrplan._checkpoints.state import damaged, restore
from lrplan._errors import PlanError, some, warn
from lrplan._rates.traced import Rows, rows_at
from lrplan._run import Controller, Era, interval_of, run_for
from lrplan._updates import interrupts, rules
from lrplan._updates.axes import Axes
from lrplan.keras import _checkpoint, _rate
from lrplan.keras._arrays import arrays, wide_type, widened
from lrplan.keras._binding import KerasBinding
from lrplan.keras._monitor import sums_of
from lrplan.keras._tracing import is_compiled, is_traced

KERAS_OPTIONS = (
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


def planned_optimizer_of(model: Any) -> PlannedOptimizer | None:
    found = getattr(model, "optimizer", None)
    found = getattr(found, "inner_optimizer", found)
    return found if isinstance(found, PlannedOptimizer) else None


@keras.saving.register_keras_serializable("lrplan")
class PlannedOptimizer(keras.optimizers.Optimizer):  # type: ignore[misc]
    def __init__(
        self, controller: Controller, names: list[Any], monitor: Any = None, **options: Any
    ) -> None:
        """`names` has one for each variable that `build` will get; None if it is not bound."""
        if keras.backend.backend() not in ("jax", "torch"):
            fix = "Set KERAS_BACKEND to jax or torch."
            raise PlanError(f"the {keras.backend.backend()} backend is not supported", fix)
        # A callable keeps Keras from storing a rate of its own.
        super().__init__(learning_rate=lambda: self.learning_rate, **options)
        self.run = run_for(controller)
        self._binding = KerasBinding(self, controller, [name for name in names if name])
        self._expected = tuple(names)
        self._interval = interval_of(monitor)
        self._applying: tuple[int, ...] | None = None  # the rows that `apply` was given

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
        self._wide = wide_type(*(variable.dtype for variable in variables))
        self._keys = [rules.moment_names(self._era.group_of(name).optimizer) for name in names]
        self._moments = {
            key: [
                self._moment(variable, key) if key in keys else None
                for variable, keys in zip(variables, self._keys, strict=True)
            ]
            for key in rules.moments_of(self._era.optimizers.values())
        }
        self._binding.attach(self._interval)
        _checkpoint.load_what_waits(self)

    def _moment(self, variable: Any, key: str) -> Any:
        if getattr(variable, "overwrite_with_gradient", False):  # float8's scales
            return None
        return self.add_variable(
            variable.shape,
            dtype=wide_type(variable.dtype),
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
        return keras.tree.map_structure(  # type: ignore[no-any-return]
            lambda a: ops.convert_to_tensor(a, "bool" if a.dtype == bool else self._wide),
            on_the_host,
        )

    @property
    def learning_rate(self) -> Any:
        """The highest rate of the next update. Writing it adjusts the run."""
        if self._applying is not None:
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
            self._applying = tuple(map(self._get_variable_index, variables))
            try:
                super().apply(grads, trainable_variables)
            finally:
                self._applying = None
            for at, row in rows.items():
                written[at].assign(ops.where(training[row], written[at].value, before[at]))
        if self._interval:
            self._binding.catch_up()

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
        rows = self._rows()
        given = dict(zip(map(self._get_variable_index, variables), grads, strict=True))
        rows = rows._replace(rates=rows.rates * self._factors.value)
        if meter := self._binding.meter:
            # On JAX, Keras works out an update for each micro-batch, and keeps the last.
            applies = (self._iterations.value + 1) % self._binding.per_update == 0
            sums = functools.partial(self._sums, rows, given)
            done = meter.measure(self._step.value, applies, rows.training, sums)
            if is_compiled():  # unless the update waits for that, XLA copies all that both read
                given = {row: arrays().where(done, grad, 0) for row, grad in given.items()}
        ratios, reached = list(ops.unstack(self._ratios.value)), np.zeros(len(self._keys), bool)
        try:
            for row, values, ratio in self._moves(rows, given):
                for variable, value in values:
                    variable.assign(value)
                reached[row] = True
                if ratio is not None:
                    ratios[row] = ops.cast(ratio, "float32")
        except BaseException:
            if reached.any():  # it counts once a weight has moved
                self._count(ops.logical_and(rows.training, reached), ratios)
                self._iterations.assign_add(1)
            raise
        self._count(ops.logical_and(rows.training, reached), ratios)

    def _moves(self, rows: Rows, grads: dict[int, Any]) -> Iterator[tuple[int, Any, Any]]:
        """Each row, the next values of its weight and then its moments, and any trust ratio."""
        era, xp, counts = self._era, arrays(), ops.cast(self._counts.value + 1, self._wide)
        options, debias = {}, {}
        for number, planned in era.optimizers.items():
            scheduled = {key: value.reshape(()) for key, value in rows.options[number].items()}
            options[number] = planned.__dict__ | scheduled
            debias[number] = rules.debiasing(planned, options[number], counts, xp)
        for row, grad in grads.items():
            group = era.group_of(self._binding.names[row])
            if not group.ever_trains:
                continue
            number, variable = group.optimizer_number, self._trainable_variables[row]
            args = rules.UpdateArgs(
                rows.rates[row],
                rows.decays[row] if group.has_decay else None,
                [each[row] for each in debias[number]],
                [(None, group.trust)] if group.trust else [],
                self._binding.axes.get(row),
            )
            slots, weight = self._slots(row), widened(variable.value)
            moments = {key: slot.value for key, slot in slots.items()}
            change, moments, ratio = rules.update(
                group.optimizer, options[number], args, weight, widened(grad), moments, xp
            )
            values = []
            for slot, new in [
                (variable, weight + change),
                *((slots[k], moments[k]) for k in slots),
            ]:
                new = ops.cast(new, slot.dtype)
                if not group.always_trains:
                    new = xp.where(rows.training[row], new, slot.value)
                values.append((slot, new))
            yield row, values, ratio

    def _sums(self, rows: Rows, grads: dict[int, Any]) -> dict[int, list[Any]]:
        """What the update will do. It is worked out once more for this, so no weight is copied."""
        variables = self._trainable_variables
        found = {
            row: sums_of(variables[row], grads[row], values[0][1], rows.training[row])
            for row, values, _ in self._moves(rows, grads)
        }
        for row in self._applying or ():
            if row not in found and not variables[row].overwrite_with_gradient:
                found[row] = sums_of(variables[row], None, None, False)
        return found

    def _slots(self, row: int) -> dict[str, Any]:
        """The variables that hold a weight's moments."""
        return {key: each[row] for key, each in self._moments.items() if each[row] is not None}

    def _count(self, moved: Any, ratios: list[Any]) -> None:
        self._step.assign_add(1)
        self._counts.assign_add(ops.cast(moved, "int32"))
        self._ratios.assign(ops.where(moved, ops.stack(ratios), self._ratios.value))

    def get_config(self) -> dict[str, Any]:
        options = {key: getattr(self, key) for key in KERAS_OPTIONS}
        if self._interval:
            options["monitor"] = self._interval
        if "muon" in self._era.algorithm:  # it is loaded without the layers
            options["axes"] = json.dumps(
                dict(zip(self._binding.names, self._binding.told, strict=True))
            )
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
            axes = json.loads(options.pop("axes", "{}"))
            told = [axes.get(name) and Axes(*map(tuple, axes[name])) for name in names if name]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise damaged(f"its config cannot be read ({error!r})") from None
        loaded = cls(Controller(restore(state)), names, **options)
        loaded._binding.told = told
        return loaded

    def save_own_variables(self, store: Any) -> None:
        _checkpoint.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        _checkpoint.load(self, store)
