import sys
import warnings

import pytest

from lrplan._cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["lrplan", *map(str, arguments)])
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            with pytest.raises(SystemExit) as exited:
                main()
        printed = capsys.readouterr()
        assert exited.value.code == status, printed
        return printed

    return run
