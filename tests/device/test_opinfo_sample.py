from tests.device import opinfo

# docs/device-operators.md says why. Which operators the sample holds depends on torch's version.
_SPARSE = {"to_sparse", "sparse.sampled_addmm"}


def test_a_sample_of_operators_agrees_with_the_cpu(tmp_path):
    verdicts = opinfo.sweep(tmp_path / "journal", every=11)
    assert len(verdicts) > 50
    assert {name: text for name, text in verdicts.items() if text != opinfo.AGREES and name not in _SPARSE} == {}
