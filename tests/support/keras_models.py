"""Frozen Keras models with random weights. The benchmarks use them too."""

import numpy as np

IMAGE_MODELS = ["MobileNetV2", "ResNet50", "EfficientNetB0"]


def _randomised(model, gain=1.0):
    """Keras's own start has neutral batch norms, and lets the signal fade to nothing."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        shape = tuple(weight.shape)
        if len(shape) > 1:
            is_depthwise = len(shape) == 4 and shape[-1] == 1
            fan_in = np.prod(shape[: 2 if is_depthwise else -1])
            weight.assign(rng.normal(size=shape) * gain / np.sqrt(fan_in))
        elif weight.name in ("gamma", "moving_variance", "variance"):
            weight.assign(rng.uniform(0.7, 1.4, shape))
        elif shape:
            weight.assign(rng.normal(size=shape) * 0.1)
    return model


def image_model(name, side):
    import keras

    make = getattr(keras.applications, name)
    model = make(weights=None, input_shape=(side, side, 3), classifier_activation=None)
    return _randomised(model, 1.6 if name == "EfficientNetB0" else 1.0)  # its gates halve it


def recurrent_model(masked=False):
    from keras import Input, Sequential, layers

    first = [layers.Masking()] if masked else []
    rest = [layers.Bidirectional(layers.GRU(6)), layers.Dense(3)]
    return _randomised(
        Sequential([Input((None, 5)), *first, layers.LSTM(8, return_sequences=True), *rest])
    )


def frozen(model, path, lower_control_flow=True):
    """Writes the model with an input `x` and an output `Identity`, and gives its GraphDef."""
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    spec = tf.TensorSpec(model.input_shape, name="x")
    function = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)
    graph = convert_variables_to_constants_v2(function, lower_control_flow).graph
    path.write_bytes((graph_def := graph.as_graph_def()).SerializeToString())
    return graph_def


def tensorflow_session(graph_def):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return tf.compat.v1.Session(graph=graph)
