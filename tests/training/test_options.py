import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partrain.errors import InputError
from partrain.shapes import Shape
from partrain.tasks.classification import Classification
from partrain.training.config import resolve_config, resolve_data_options, validate_notation
from partrain.training.options import FIELDS, Options, format_config, validate_options


def resolve_options(values):
    validate_notation(values)
    return resolve_config(values, Classification(("a", "b"), ("a", "b")), Shape(1, 28, 28), 1000)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "cross-entropy"),
        ({"model": "Classic"}, "mse"),
        ({"task": "regress"}, "mse"),
        ({"model": "classic", "loss": "cross-entropy"}, "cross-entropy"),
    ],
)
def test_reader_receives_the_loss_that_the_run_will_use(values, expected):
    assert resolve_data_options(values).reader_options.loss == resolve_options(values).loss == expected


def test_layer_notation_uses_the_documented_defaults():
    options = resolve_options({"model": "dense(classes)"})
    assert (options.loss, options.optimizer, options.lr, options.schedule) == (
        "cross-entropy",
        "adam",
        0.003,
        "one-cycle",
    )
    assert (options.momentum, options.beta2, options.batch_size, options.epochs) == (0.9, 0.999, 128, 10)
    assert (options.weight_decay, options.label_smoothing, options.augment, options.seed) == (0, 0, "none", 0)
    assert resolve_options({"model": "dense(classes)", "optimizer": "sgd"}).lr == 0.05


def test_command_line_overrides_config_file_which_overrides_preset(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('\ufeffmodel = "classic"\r\nbatch-size = 7\nepochs = 2\nweight_decay = 0.5\n')
    options = resolve_options(validate_options({"config": config, "epochs": "3"}))
    assert (options.epochs, options.batch_size, options.weight_decay) == (3, 7, 0.5)
    assert (options.lr, options.loss, options.schedule) == (1, "mse", "one-cycle")


def test_settings_round_trip_through_a_config_file():
    raw_values = {"data": '/a "b"\\\x7f\n🙂.csv', "shape": (1, 2, 3), "header": "no", "test": 0, "lr": 1e-7}
    settings = resolve_options(validate_options(raw_values | {"model": "lenet"})).to_settings()
    assert resolve_options(validate_options(tomllib.loads(format_config(settings)))).to_settings() == settings


def test_python_values_parse_like_strings():
    python = {"epochs": np.int64(3), "test": np.float32(0.25), "run": Path("a"), "header": True, "shape": [1, 2, 3]}
    assert validate_options(python) == validate_options(
        {"epochs": "3", "test": "0.25", "run": "a", "header": "yes", "shape": "1x2x3"}
    )


@pytest.mark.parametrize(
    ("raw_values", "message"),
    [
        ({"epochs": -1}, "--epochs must be an integer from 0 to 100,000, not -1"),
        ({"epochs": 2.5}, "--epochs must be"),
        ({"workers": True}, "--workers must be"),
        ({"workers": "100000"}, "from 1 to 1,024"),
        ({"lr": "nan"}, "--lr must be"),
        ({"momentum": 1}, "below 1"),
        ({"test": "20"}, "a fraction of at least 0 and below 1"),
        ({"shape": "28x28"}, "such as 1x28x28"),
        ({"optimizer": "adamw"}, "Did you mean adam"),
        ({"batchsize": 3}, "Did you mean batch_size"),
        ({"data": np.zeros((9, 4, 4))}, r"a pair \(images, labels\)"),
        ({"model": "lenett"}, "Did you mean lenet"),
        ({"model": "conv(3,3) rleu"}, "Did you mean relu"),
        ({"augment": "flop"}, "--augment.*Did you mean flip"),
    ],
)
def test_invalid_value_error_names_the_option(raw_values, message):
    with pytest.raises(InputError, match=message):
        resolve_options(validate_options(raw_values))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model = lenet", "is not TOML"),
        (b"\xff\xfe", "is not TOML in UTF-8"),
        (b"a = " + b"[" * 100_000, "is not TOML"),
        (b"epoch = 3", "Did you mean epochs"),
        (b"[training]\nepochs = 3", "no option 'training'"),
        (b"config = 'run.toml'", "cannot set the option config"),
        (b"#" * 1_000_001, "at most"),
    ],
    ids=range(7),
)
def test_invalid_config_error_names_the_file(tmp_path, content, message):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(InputError, match=f"run.toml.*{message}"):
        validate_options({"config": tmp_path / "run.toml"})


@given(
    st.sampled_from([name for name in FIELDS if name != "config"]),
    st.recursive(st.booleans() | st.integers() | st.floats() | st.text() | st.dates(), st.lists, max_leaves=4),
)
def test_any_value_is_accepted_or_raises_input_error(name, value):
    try:
        assert isinstance(resolve_options(validate_options({name: value})), Options)
    except InputError as error:
        assert name.replace("_", "-") in str(error)
