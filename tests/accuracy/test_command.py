import pytest

from tests.accuracy.__main__ import main


def test_regression_tutorial_meets_error_target(capsys):
    assert main(["regression"]) == 0
    assert "| yes |" in capsys.readouterr().out


def test_missing_data_option_is_reported_before_training(capsys):
    with pytest.raises(SystemExit):
        main(["regression", "fast"])
    captured = capsys.readouterr()
    assert "fast needs --mnist" in captured.err
    assert not captured.out
