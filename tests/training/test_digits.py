import runpy


def test_the_example_reaches_eagers_accuracy(capsys, pytestconfig):
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "train_digits.py"), run_name="__main__")
    eager, fast, share = (float(line.rpartition(" ")[2]) for line in capsys.readouterr().out.splitlines())
    assert eager >= 0.95
    assert fast >= eager - 0.01
    assert share > 0
