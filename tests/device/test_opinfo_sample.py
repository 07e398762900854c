from tests.device import opinfo


def test_a_sample_of_operators_agrees_with_the_cpu(tmp_path):
    verdicts = opinfo.sweep(tmp_path / "journal", every=11)
    assert len(verdicts) > 50
    assert {name: text for name, text in verdicts.items() if text != opinfo.AGREES} == {}
