import csv
import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from partrain.cli.main import main
from partrain.training.prediction_table import escape_formula
from tests.store.samples import CLASSES, compute_reference, create_checkpoint, create_images, save_run

X = create_images(create_checkpoint())
PROBABILITIES = compute_reference(create_checkpoint(), X).outputs.reshape(len(X), 3)
BEST = PROBABILITIES.argmax(axis=1)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_run("run", create_checkpoint())
    np.savez("x.npz", x=X)
    return tmp_path


@pytest.fixture
def predict(capsys):
    def run_predict(*arguments, run="run"):
        assert main(["predict", run, *arguments]) == 0
        return list(csv.reader(io.StringIO(capsys.readouterr().out)))

    return run_predict


def test_rows_are_in_input_order_with_label_and_confidence(predict):
    header, *rows = predict("--data", "x.npz")
    assert header == ["record", "prediction", "confidence"]
    assert [row[:2] for row in rows] == [[str(index), CLASSES[best]] for index, best in enumerate(BEST)]
    np.testing.assert_allclose([float(row[2]) for row in rows], PROBABILITIES.max(axis=1), atol=1e-5)


def test_probabilities_add_one_column_per_class(predict):
    header, *rows = predict("--data", "x.npz", "--columns", "id=number", "--probabilities")
    assert header == ["id", *CLASSES]
    np.testing.assert_allclose(np.array(rows, float)[:, 1:], PROBABILITIES, atol=1e-5)


def test_class_named_like_a_column_gets_a_prefixed_title(predict):
    save_run("music", create_checkpoint(classes=("disc", "record", "tape")))
    assert predict("--data", "x.npz", "--probabilities", run="music")[0][3:5] == [
        "probability_disc",
        "probability_record",
    ]


def test_row_numbers_continue_across_chunks(predict, monkeypatch):
    expected = predict("--data", "x.npz", "--columns", "record,number,prediction")
    monkeypatch.setattr("partrain.training.prediction_table.CHUNK_CELLS", 21)
    assert predict("--data", "x.npz", "--columns", "record,number,prediction") == expected


def test_train_and_predict_produce_a_kaggle_submission(working_directory):
    rng, pixels = np.random.default_rng(0), ",".join(f"pixel{n}" for n in range(64))
    labels = rng.choice([-1, 3, 7], 260)
    x = rng.integers(0, 50, (260, 64)) + 200 * (np.arange(64) // 8 == labels[:, None] % 8 - (labels[:, None] < 0))
    np.savetxt("train.csv", np.column_stack([labels, x])[:240], "%d", ",", header=f"label,{pixels}", comments="")
    np.savetxt("test.csv", x[240:], "%d", ",", header=pixels, comments="")
    train = "--data train.csv --run kaggle --model dense(classes) --batch-size 16 --lr 0.01 --workers 1"
    submit = "predict kaggle --data test.csv --columns ImageId=number,Label=prediction --output submission.csv"
    assert main(train.split()) == main(submit.split()) == 0
    expected = "".join(f"{number},{label}\n" for number, label in enumerate(labels[240:], 1))
    assert (working_directory / "submission.csv").read_text() == "ImageId,Label\n" + expected


def test_test_split_is_selected_and_reported(capsys):
    np.savez("keras.npz", x_train=X[:15], y_train=np.zeros(15), x_test=X[15:], y_test=np.zeros(5))
    assert main(["predict", "run", "--data", "keras.npz", "--columns", "prediction"]) == 0
    out, err = capsys.readouterr()
    assert out.split()[1:] == [CLASSES[best] for best in BEST[15:]]
    assert "the test split of keras.npz: 5 samples" in err


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(predict, working_directory):
    classes = ("=1+1", "[red]a,b", "\x1b[2J")
    save_run("odd", create_checkpoint(classes=classes))
    Image.fromarray(X[0, 0]).save("=cmd.png")
    header, row = predict("--data", "=cmd.png", "--probabilities", run="odd")
    assert (header[3:], row[0]) == (["'=1+1", "[red]a,b", r"\x1b[2J"], "'=cmd.png")
    predict("--data", "=cmd.png", "--probabilities", "--output", "out.csv", run="odd")
    assert next(csv.reader((working_directory / "out.csv").read_text().splitlines()))[3:] == ["'=1+1", *classes[1:]]


def test_only_formulas_get_an_apostrophe():
    for formula in ("=A1", "+A1", "-1+2", "@SUM(1)", " =1", "\t1", "-1\n=2"):
        assert escape_formula(formula) == "'" + formula
    for literal in ("-1", "+1", "-0.5", "-1e-3", "-", "+", "007", "a=b", ""):
        assert escape_formula(literal) == literal


def test_regression_has_one_column_per_value(predict):
    checkpoint = create_checkpoint("conv(2,3,stride=2) dropout(0.1)", classes=())
    save_run("values", checkpoint)
    header, *rows = predict("--data", "x.npz", run="values")
    assert header == ["record", *(f"prediction_{n}" for n in range(18))]
    np.testing.assert_allclose(
        np.array(rows, float)[:, 1:], compute_reference(checkpoint, X).outputs.reshape(-1, 18), atol=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict run --data x.npz --columns predicton", "Did you mean prediction?"),
        ("predict run --data x.npz --columns number=ImageId", "Write ImageId=number"),
        ("predict run --data x.npz --columns a=number,a=record", "twice"),
        ("predict run --data x.npz --output x.npz", "Choose another --output"),
        ("predict run --data x.npz --output nowhere/out.csv", "the directory nowhere does not exist"),
        ("predict run --data x.npz --workers 0", "--workers must be"),
        ("predict run --data missing.csv", "missing.csv does not exist"),
        ("predict missing --data x.npz", "missing does not exist"),
        ("export run --output run/checkpoint.h5", "Choose another --output"),
        ("export run --output run", "it is a directory"),
    ],
)
def test_invalid_arguments_print_one_line_and_exit_with_status_2(capsys, arguments, message):
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and message in err


def test_predicting_one_image_imports_no_unused_library():
    Image.fromarray(X[0, 0]).save("one.png")
    script = (
        "import sys; from partrain.cli.main import main; main(['predict', 'run', '--data', 'one.png']);"
        "print(sorted({'h5py', 'joblib', 'matplotlib', 'onnx', 'pyarrow', 'rich'} & set(sys.modules)))"
    )
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines[1].startswith(f"one.png,{CLASSES[BEST[0]]},") and lines[2] == "[]"
