"""Record Keras models with tf2onnx: ``python -m tests.exporters.record_keras``.

It needs tensorflow-cpu and tf2onnx. The fixtures are from TensorFlow 2.22, Keras 3.16 and
tf2onnx 1.17.
"""

from functools import partial

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

from tests.exporters.recording import (
    N_CLASSES,
    N_ROWS,
    N_STEPS,
    N_TOKENS,
    STEP_SIZE,
    Recording,
    draw_inputs,
    draw_labels,
)

# tf2onnx cannot convert the Erfc of the exact GELU.
gelu = partial(keras.activations.gelu, approximate=True)
same_conv = partial(layers.Conv2D, kernel_size=3, padding="same")


def cnn(x):
    x = layers.MaxPool2D()(same_conv(4, activation="relu")(x))
    x = layers.PReLU(shared_axes=[1, 2])(layers.GroupNormalization(2)(x))
    return layers.Dropout(0.5)(layers.Flatten()(same_conv(5, strides=2, activation="tanh")(x)))


def mobile(x):
    x = layers.Conv2D(4, 1, activation="hard_swish")(x)
    h = layers.ReLU(6)(layers.DepthwiseConv2D(3, padding="same")(x))
    pooled = layers.GlobalAveragePooling2D(keepdims=True)(h)
    x += h * layers.Conv2D(4, 1, activation="sigmoid")(pooled)
    return layers.GlobalAveragePooling2D()(layers.SeparableConv2D(5, 3, 2, activation="swish")(x))


def unet(x):
    fine = same_conv(4, activation="relu")(x)
    coarse = same_conv(5, activation="elu")(layers.AveragePooling2D(2)(fine))
    learned = layers.Conv2DTranspose(2, 3, strides=2, padding="same")(coarse)
    smooth = layers.UpSampling2D(interpolation="bilinear")(coarse)
    return layers.Concatenate()([fine, learned, smooth])


def rnn(x):
    return layers.SimpleRNN(4)(layers.Conv1D(4, 3, padding="causal", dilation_rate=2)(x))


def gru(x):
    return layers.GRU(4)(x)


def lstm_tagger(x):
    x = layers.Embedding(N_TOKENS, 5)(x)
    return layers.Bidirectional(layers.LSTM(4, return_sequences=True, name="fused"))(x)


def masked_lstm(x):
    return layers.LSTM(4)(layers.Embedding(N_TOKENS, 5, mask_zero=True)(x))


def masked_gru_tagger(x):
    return layers.GRU(4, return_sequences=True)(layers.Embedding(N_TOKENS, 5, mask_zero=True)(x))


def unrolled_lstm(x):
    return layers.LSTM(4, unroll=True)(layers.LayerNormalization()(x))


def transformer(x):
    x = layers.Embedding(N_TOKENS, 8)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(10, gelu)(x)))
    return layers.GlobalAveragePooling1D()(x)


def record(body, shape, dtype):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    x = keras.Input(shape, dtype=dtype)
    model = keras.Model(x, layers.Dense(N_CLASSES, "softmax")(body(x)))
    # Left as they start, zero biases would be dropped and equal tensors merged.
    for weight in model.trainable_weights:
        weight.assign_add(keras.random.normal(weight.shape, stddev=1e-3))
    signature = [tf.TensorSpec((None, *shape), dtype, "x")]
    exported, _ = tf2onnx.convert.from_function(tf.function(lambda x: model(x)), signature)

    X, y = draw_inputs(shape, dtype), draw_labels(model.output.shape[1:-1])
    weights, losses = model.trainable_weights, []
    for _ in range(N_STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(keras.losses.sparse_categorical_crossentropy(y, model(X))) / N_ROWS
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            # ONNX's LSTM adds two biases where Keras has one, so their sum moves twice as far.
            copies = 2 if "fused" in weight.path and weight.name == "bias" else 1
            weight.assign_sub(copies * STEP_SIZE * tf.convert_to_tensor(gradient))
        losses.append(float(loss))
    return Recording(exported.SerializeToString(), X, y, np.array(losses), model(X).numpy())


if __name__ == "__main__":
    for bodies, shape, dtype in [
        ([cnn, mobile, unet], (8, 8, 2), "float32"),
        ([rnn, gru, unrolled_lstm], (6, 3), "float32"),
        ([lstm_tagger, masked_lstm, masked_gru_tagger, transformer], (6,), "int32"),
    ]:
        for body in bodies:
            record(body, shape, dtype).save(f"keras_{body.__name__}")
