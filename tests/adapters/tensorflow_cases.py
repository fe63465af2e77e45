"""Tests that import TensorFlow. tests/faults/test_tensorflow.py runs them in a child process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import onward
from onward.cli.export import command as export
from onward.debug.fingerprints import fingerprints
from onward.errors import CheckpointError, UsageError
from onward.store.snapshots import Poisoned
from onward.worker.crash import explain
from onward.worker.start import end_current_run
from tests.faults.harness import events, read_lines

SAMPLES = [(np.float32([n / 8, 1, -n / 4]), np.float32([n % 2])) for n in range(8)]
X = np.stack([x for x, _ in SAMPLES])


@pytest.fixture
def begin(start):
    return lambda **settings: start(framework="tf", **settings)


class Net(keras.Model):
    def __init__(self, width=4):
        super().__init__()
        self.stack = [layers.Dense(width), layers.BatchNormalization(), layers.Dropout(0.5)]
        self.head = layers.Dense(1)

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x, training=training)
        return self.head(x)


class Scale(tf.Module):
    def __init__(self):
        self.factors = {"a": [tf.Variable(1.0)]}
        self.drop = layers.Dropout(0.1)

    def __call__(self, x):
        return self.drop(x, training=True) * self.factors["a"][0]


def train(run, steps, lr=0.01, width=4):
    """Eagerly, with a model and an optimizer that the first step builds."""
    model, scale, shift = Net(width), Scale(), tf.Variable(0.0)
    optimizer, mean = keras.optimizers.Adam(lr), keras.metrics.Mean()
    loader = run.loader(SAMPLES, 4, shuffle=True)
    run.track(optimizer=optimizer, model=model, scale=scale, shift=shift, mean=mean)
    for _ in run.epochs(steps=steps):
        for x, y in loader:
            assert type(x) is np.ndarray
            x = x + keras.random.normal(x.shape) + tf.random.get_global_generator().normal(x.shape)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(scale(x), training=True) + shift - y) ** 2)
            variables = [shift, *model.trainable_variables, *scale.trainable_variables]
            optimizer.apply(tape.gradient(loss, variables), variables)
            optimizer.learning_rate = optimizer.learning_rate / 2
            mean.update_state(loss)
            run.state["total"] = run.state.get("total", 0) + loss
            run.log(loss=loss, shift=shift, total=run.state["total"].numpy())
    end_current_run()
    return model, optimizer


def outcome(folder):
    return fingerprints(onward.load(folder), ""), read_lines(folder / "metrics.jsonl")


def test_an_eager_step_resumes_exactly_and_exports_to_keras(begin, tmp_path):
    model, _ = train(begin(dir="calm"), 4)
    for steps in 1, 4:
        train(begin(), steps)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "calm")
    assert onward.load("run")["shift"].item() != 0

    export(["run", "net.weights.h5"], standalone_mode=False)
    fresh = Net()
    fresh(X)
    fresh.load_weights("net.weights.h5")
    assert np.array_equal(fresh(X), model(X))
    with pytest.raises(UsageError, match="no place for factors/a/0"):
        export(["run", "scale.weights.h5", "--field", "scale"], standalone_mode=False)


def test_a_changed_rate_takes_effect_and_a_changed_model_is_refused(begin, tmp_path):
    train(begin(), 1)
    _, optimizer = train(begin(), 1, lr=0.04)
    assert float(optimizer.learning_rate.numpy()) == pytest.approx(0.02)
    assert [e["key"] for e in events(tmp_path / "run", "changed")] == ["optimizer/learning_rate"]
    with pytest.raises(CheckpointError, match=r"\(3, 4\) in the checkpoint, \(3, 5\) in the model"):
        train(begin(), 2, width=5)


def functional():
    inputs = keras.Input((3,))
    return keras.Model(inputs, keras.Sequential([layers.Dense(2), layers.Dense(1)])(inputs))


def test_the_seed_decides_the_weights_unless_a_keras_file_does(begin):
    def first_weights(name, **settings):
        run, model = begin(dir=name, **settings), functional()
        run.track(model=model)
        return model, model(X).numpy().tolist()

    model, first = first_weights("a")
    model.save_weights("a.weights.h5")
    assert first == first_weights("b")[1] != first_weights("c", seed=1)[1]
    assert first == first_weights("d", seed=1, weights="a.weights.h5")[1]


def test_a_compiled_model_brings_its_optimizer_and_frozen_layers(begin):
    def fit(steps, **settings):
        run, model = begin(**settings), functional()
        model.compile(keras.optimizers.SGD(momentum=0.9), "mse", run_eagerly=True)
        run.track(model=model)
        for step in run.steps(steps):
            model.train_on_batch(X, X[:, :1])
            if step == 0:
                model.layers[1].layers[0].trainable = False
        return [weight.tolist() for weight in model.get_weights()]

    fit(1)
    assert fit(3) == fit(3, dir="calm")


def test_tensorflows_own_checkpoint_object_is_tracked_by_what_it_holds(begin):
    def fit(steps, **settings):
        run, model, optimizer = begin(**settings), functional(), keras.optimizers.Adam()
        run.track(all=tf.train.Checkpoint(net=model, optimizer=optimizer))
        for _ in run.steps(steps):
            optimizer.apply([w * 2 for w in model.weights], model.weights)
        return [weight.tolist() for weight in model.get_weights()]

    fit(1)
    assert fit(3) == fit(3, dir="calm")


def test_what_cannot_resume_is_announced(begin, capsys):
    run, model, rows = begin(), functional(), tf.data.Dataset.from_tensor_slices(X)
    run.loader(rows.shuffle(4, seed=1, reshuffle_each_iteration=False).batch(2))
    assert "shuffle" not in capsys.readouterr().err
    run.loader(rows.shuffle(4).batch(2))
    assert "tf.data's shuffle cannot be saved" in capsys.readouterr().err
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(X, X[:, :1], verbose=0)
    assert "this training is not saved" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Data goes to"):
        run.track(batches=iter(rows))


def test_evaluation_of_a_tf_data_set_splits_what_does_not_fit(begin):
    def score(batch):
        assert type(batch["x"]) is np.ndarray
        x = tf.constant(batch["x"])
        tf.ones((1 << 24,) * 2 if len(x) > 2 else 1)
        return tf.reduce_mean(x), {"columns": tf.reduce_mean(x, 0)}, 2 * x

    run = begin()
    loader = run.loader(tf.data.Dataset.from_tensor_slices({"x": X}), 5, training=False)
    result = run.evaluate(score, loader)
    assert result.loss == pytest.approx(X.mean())
    assert result.metrics["columns"] == pytest.approx(X.mean(0))
    assert np.array_equal(result.outputs, 2 * X)


def test_a_non_finite_variable_is_never_saved(begin):
    run, weight = begin(), tf.Variable([1.0], dtype=tf.bfloat16)
    run.track(weight=weight)
    with pytest.raises(Poisoned, match="weight"):
        for _ in run.steps(1):
            weight.assign([np.nan])
    with pytest.raises(Poisoned):
        end_current_run()
    assert not list(run.dir.glob("checkpoints/step-*"))


def test_what_cannot_work_says_so(begin, start):
    run, loose = begin(), tf.Variable(1.0, name="loose")
    assert run.device == "/CPU:0"
    for method in "prepare", "update", "lanes":
        with pytest.raises(UsageError, match=f"run.{method} is for torch"):
            getattr(run, method)(loose)
    with pytest.raises(UsageError, match="no value inside"):
        tf.function(lambda: run.log(x=loose + 1), autograph=False)()
    with pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        tf.ones((1 << 24,) * 2)
    assert "TensorFlow ran out of memory" in explain(caught.value, True, False).report
    optimizer = keras.optimizers.SGD()
    optimizer.build([loose])
    run.track(optimizer=optimizer)
    with pytest.raises(CheckpointError, match="loose:0, which is not tracked"):
        list(run.steps(1))
    with pytest.raises(UsageError, match=r"cuda:99, but TensorFlow .* finds"):
        begin(dir="gpu", device="cuda:99")
    with pytest.raises(UsageError, match='framework="tf"'):
        start(dir="torch", framework="torch").track(model=Net())
