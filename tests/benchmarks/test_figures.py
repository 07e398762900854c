"""The docs' tables are those of the committed results."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from benchmarks import output, revision
from benchmarks.costs import __main__ as costs
from benchmarks.costs.measure import Figure
from benchmarks.figures.__main__ import stale_pages
from benchmarks.figures.headlines import HEADLINES
from benchmarks.figures.results import Row

CHECKOUT = Path(__file__).parents[2]


def test_the_pages_match_the_results():
    assert not list(stale_pages(CHECKOUT)), "run `make figures`"


@pytest.fixture
def folder(tmp_path):
    """The results of a checkout whose page has a place for some tables."""
    (tmp_path / "docs").mkdir()
    tables = "costs", "revision", "lead", "peers", "latency", "error"
    marks = [f"<!-- figures: {table} -->\nold\n<!-- end -->\n" for table in tables]
    (tmp_path / "docs/performance.md").write_text("Prose.\n".join(marks))
    (tmp_path / "README.md").write_text("<!-- figures: lead-ranges -->\n<!-- end -->\n")
    (tmp_path / "benchmarks/results").mkdir(parents=True)
    return tmp_path / "benchmarks/results"


def _text(folder):
    return "".join(stale_pages(folder.parents[1]).values())


def test_each_revision_of_the_costs_gets_a_column(folder, monkeypatch):
    def wrong(fresh):
        raise ValueError("a wrong answer")

    for name, value in {"before": 5.4321, "now": 0.25}.items():
        row = costs.Cost("A cost", lambda fresh, value=value: [Figure("mean", value, "ms")])
        monkeypatch.setattr(costs, "COSTS", {"right": row, "wrong": costs.Cost("Another", wrong)})
        monkeypatch.setattr(costs.source, "current_revision", lambda name=name: name)
        assert costs.main(["--threads", "3", "--json", str(folder / f"{name}.json")]) == 1
    text = _text(folder)
    assert "| Cost | Figure | At before | At now |" in text and "| A cost | mean | 5.43 ms | 0.250 ms |" in text
    assert "| Another | | failed | failed |" in text
    assert "Revision: before, now. Threads: 3." in text and "Prose." in text and "old" not in text


def test_a_models_precisions_against_a_revision_share_a_line(folder):
    facts = {"benchmark": "revision", "revision": "new", "baseline": "first", "threads": 2}
    for result in (
        revision.Result("bert", "fp32", speed=0.9712, new_fallbacks=["sort"]),
        revision.Result("bert", "int8", failure="crashed"),
    ):
        output.write_json(folder / f"{result.dtype}.json", facts | {"results": [asdict(result)]})
    assert "| BERT | 0.971 (new fallbacks: 1) | failed |" in _text(folder)


def test_a_race_against_peers_gives_a_row_and_the_readmes_range(folder):
    speeds = {"resnet50": 0.9, "vit": 1.1, "bert": 1.2, "minilm": 1.3, "mobilenetv2": 1.4, "hifigan": 2.0}
    race = {"benchmark": "race", "dtype": "int8", "batch": 1, "threads": 2, "rounds": 5, "mean_lead": 1.276}
    race |= {"reference": "openvino", "leads": {name: {"speed": speed} for name, speed in speeds.items()}}
    race["results"] = [
        {"runner": "openvino", "model": "vit", "failure": "crashed"},
        {"runner": "torchweld", "model": "vit", "failure": None, "speed": 1.1, "seconds": 0.04321, "error": 0.0123},
    ]
    output.write_json(folder / "race.json", race)
    text = _text(folder)
    assert "| OpenVINO | 5 | int8 | 0.90 | 1.10 | 1.20 | 1.30 | 1.40 | 2.00 | 1.28 |" in text
    assert "| int8 | 1.28 to 1.28 | 0.90 to 2.00 |" in text
    assert "| int8 | torchweld | 1.10 |" in text and "| int8 | 43.2 |" in text
    assert "| int8 | OpenVINO | failed |\n| | torchweld | 1.2e-02 |" in text


def test_the_readmes_jobs_are_all_from_one_cpu():
    def chat(cpu, figure, ratio):
        return Row("generation", cpu, "a", {"Model": "360M", "Precision": "int4", "Figure": figure, "Ratio": ratio})

    rows = [
        Row("lead", "Other", "a", {"Precision": "fp32", "ResNet-50": "9.99"}),
        Row("lead", "Zen", "a", {"Precision": "fp32", "ResNet-50": "0.91"}),
        Row("latency", "Zen", "a", {}),
        Row("search", "Other", "a", {"Speed over OpenVINO": "9.99"}),
        Row("search", "Zen", "a", {"Speed over OpenVINO": "2.22"}),
        chat("Other", "Decoding, tokens/s", "9.99"),
        chat("Zen", "The prompt, tokens/s", "9.99"),
        chat("Zen", "Decoding, tokens/s", "1.33"),
    ]
    speeds = [line["Speed over the peer, on two cores of a Zen"] for line in HEADLINES["jobs"](rows)]
    assert speeds == ["**0.91** in fp32", "**2.22** in fp32", "**1.33** in int4"]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"benchmark": "recorded", "cpu": "A", "revision": "b", "tables": {"lost": [{"x": 1}]}}, "no page.*lost"),
        ({"benchmark": "unknown"}, "result.json is not a result"),
    ],
)
def test_a_result_is_never_left_out_in_silence(folder, result, message):
    (folder / "result.json").write_text(json.dumps(result))
    with pytest.raises(ValueError, match=message):
        _text(folder)
