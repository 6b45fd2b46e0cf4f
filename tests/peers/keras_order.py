"""When a Keras model's forward pass first reads each variable. It uses nothing of lrplan."""

import jax
import keras


def application(name):
    """One of `keras.applications`, whose variables have shapes and no values."""
    with keras.StatelessScope(initialize_variables=False):
        model = getattr(keras.applications, name)(weights=None)
    keras.src.backend.common.global_state.set_global_attribute("uninitialized_variables", [])
    return model


def first_reads(model):
    """For the `id` of each trainable variable, the step of the traced pass that reads it."""

    def blank(variables):
        return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in variables]

    image = jax.ShapeDtypeStruct([size or 224 for size in (1, *model.input_shape[1:])], "float32")
    trained = model.trainable_variables
    trace = jax.make_jaxpr(model.stateless_call)(
        blank(trained), blank(model.non_trainable_variables), image
    ).jaxpr
    steps = {}
    for step, equation in enumerate(trace.eqns):
        for operand in equation.invars:
            steps.setdefault(id(operand), step)
    return {id(v): steps[id(operand)] for v, operand in zip(trained, trace.invars, strict=False)}
