"""The speed over the fastest peer, and its chart."""

import json
from dataclasses import asdict

import pytest
from matplotlib.colors import to_hex

from benchmarks import chart
from benchmarks.lead import Lead, leads, mean_lead
from benchmarks.race import Result

SECONDS = {
    "won": {"eager": 1.0, "openvino": 16.0, "inductor": 20.0, "zentorch": None, "torchweld": 2.0},
    "lost": {"openvino": 3.0, "onnxruntime": 1.0, "torchweld": 2.0},
}


def _results(seconds):
    return [
        Result(model, runner, failure=None if time else "crashed", round_seconds=[time] if time else [])
        for model, runners in seconds.items()
        for runner, time in runners.items()
    ]


def _race_file(folder, dtype, seconds=SECONDS, cpu="Some CPU"):
    results, path = _results(seconds), folder / f"{dtype}.json"
    found = leads(results)
    race = {"cpu": cpu, "features": ["avx2"], "threads": 2, "batch": 1, "dtype": dtype, "mean_lead": mean_lead(found)}
    race |= {"results": list(map(asdict, results)), "leads": {model: asdict(lead) for model, lead in found.items()}}
    path.write_text(json.dumps(race))
    return path


def test_each_model_has_its_own_fastest_peer():
    found = leads(_results(SECONDS))
    assert found == {"won": Lead(8.0, "openvino", ["zentorch"]), "lost": Lead(0.5, "onnxruntime", [])}
    assert mean_lead(found) == pytest.approx(2.0)


@pytest.mark.parametrize("runners", [{"openvino": 1.0, "torchweld": None}, {"openvino": None, "torchweld": 1.0}])
def test_a_model_with_no_figure_leaves_no_mean(runners):
    assert mean_lead(leads(_results(SECONDS | {"broken": runners}))) is None


def test_wins_and_losses_lie_on_their_sides_of_one(tmp_path):
    (panel,) = chart.draw(chart.read_races([_race_file(tmp_path, "fp32")])).axes
    assert [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in panel.patches] == [
        (1, pytest.approx(speed)) for speed in (8, 0.5, 2)
    ]
    won, lost, mean = (to_hex(bar.get_facecolor()) for bar in panel.patches)
    assert won == mean != lost
    assert panel.get_xlim()[0] < 0.5


def test_the_chart_names_the_cpu_each_precision_and_each_failure(tmp_path):
    failed = SECONDS | {"lost": {"openvino": 1.0, "torchweld": None}}
    files = [_race_file(tmp_path, "int8", failed), _race_file(tmp_path, "fp32"), _race_file(tmp_path, "bf16")]
    assert chart.main([*map(str, files), "-o", str(tmp_path / "chart.svg")]) == 0
    drawing = (tmp_path / "chart.svg").read_text()
    for text in ("Some CPU", "fp32", "bf16 (not native", "int8", "0.50  ONNX Runtime", "- failed -", "zentorch failed"):
        assert text in drawing


def test_races_on_different_cpus_are_not_drawn_together(tmp_path, capsys):
    files = [_race_file(tmp_path, "fp32"), _race_file(tmp_path, "int8", cpu="Another CPU")]
    with pytest.raises(SystemExit, match="2"):
        chart.main([*map(str, files), "-o", str(tmp_path / "chart.svg")])
    assert "differ in cpu" in capsys.readouterr().err
