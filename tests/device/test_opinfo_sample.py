from tests.device import opinfo


def test_a_sample_of_operators_agrees_with_the_cpu(tmp_path):
    verdicts = opinfo.sweep(tmp_path / "journal", every=11)
    assert len(verdicts) > 50
    # docs/device-operators.md says why. Whether the sample holds this operator depends on torch's version.
    if "to_sparse" in verdicts:
        assert "invalid gradient at index 0 - expected device dpcpp:0 but got cpu" in verdicts.pop("to_sparse")
    assert {name: text for name, text in verdicts.items() if text != opinfo.AGREES} == {}
