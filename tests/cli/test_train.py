import importlib.metadata
import json
import subprocess
import sys

import pytest

from partrain.cli.main import COMMANDS, main
from partrain.training.options import FIELDS, format_flag
from tests.training import tiny


def build_arguments(**options):
    return [str(token) for name, value in (tiny.OPTIONS | options).items() for token in (format_flag(name), value)]


def test_help_names_every_option_command_and_layer():
    result = subprocess.run([sys.executable, "-m", "partrain", "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert all(
        token in " ".join(result.stdout.split())
        for token in (*map(format_flag, FIELDS), *COMMANDS[1:], "batchnorm", "otherwise 128", "examples:")
    )
    assert (
        "default by --model: pretrained 0.1 from 500 to 10,000 samples; scratch 0.1 for classification; vgg 0.1"
        in " ".join(result.stdout.split())
    )


def test_arguments_are_parsed_without_loading_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "partrain", "--epochs", "many"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "numpy" not in result.stderr


def test_version_prints_the_installed_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"partrain {importlib.metadata.version('partrain')}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--epoch 3", "Did you mean --epochs?"),
        ("--batch_size=3", "Did you mean --batch-size?"),
        ("--learning-rate 3", "--help"),
        ("--epochs", "expected one argument"),
        ("--epochs many", "--epochs must be an integer"),
        ("--model resnett", "Did you mean resnet?"),
        ("--model conv(3,3) relu", "needs quotes"),
        ("--config missing.toml", "Cannot read the config file missing.toml"),
        ("--data \x1b[2J.csv", r"\x1b[2J.csv does not exist"),
        ("evalute runs/a", "Did you mean evaluate?"),
        ("resume runs/a", "Did you mean --resume?"),
        ("digits.csv", "--data digits.csv"),
    ],
)
def test_invalid_arguments_print_one_line_and_exit_with_status_2(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


def test_windows_error_recommends_wsl(capsys, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main([]) == 2
    assert "WSL" in capsys.readouterr().err


def test_results_go_to_stdout_and_one_line_per_epoch_to_stderr(tmp_path, capsys):
    options = build_arguments(data=tiny.save_dataset(tmp_path / "data.npz"), run=tmp_path / "run", epochs=2, workers=1)
    assert main([*options, "--json", "--profile"]) == 0
    out, err = capsys.readouterr()
    expected = {"run": str(tmp_path / "run"), "epochs": 2, "steps": 14, "classes": ["0", "1", "2"], "workers": 1}
    assert json.loads(out).items() >= (expected | {"train_records": 408, "test_records": 120}).items()
    assert sum(line.startswith("epoch") for line in err.splitlines()) == 2
    assert "forward" in err
    assert not {"\r", "\x1b"} & set(err)


@pytest.mark.parametrize(
    ("environment", "status"),
    [
        ({"PMI_SIZE": "4"}, 2),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, 2),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}, 2),
        ({"SLURM_NTASKS": "4"}, 0),
        ({"SLURM_STEP_NUM_TASKS": "1", "SLURM_ARRAY_TASK_COUNT": "8"}, 0),
    ],
)
def test_mpi_flag_is_required_only_with_several_ranks(environment, status, tmp_path, monkeypatch, capsys):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (
        main(build_arguments(data=tiny.save_dataset(tmp_path / "data.npz"), run=tmp_path / "run", epochs=0, workers=1))
        == status
    )
    assert ("Add --mpi" in capsys.readouterr().err) == bool(status)
