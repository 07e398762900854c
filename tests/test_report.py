"""The report's summary, its table and its page."""

from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import torchweld
from tests.support.modules import Function
from torchweld._profile import summary

NAME = "<script>[bold]&\x1b[2J"


class _Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report():
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.LayerNorm(16)) for _ in range(30)]
    model = nn.Sequential(*blocks, Function(lambda x: x.sort().values.cumsum(1).double().tanh().float().topk(3).values))
    model.add_module(NAME, nn.Linear(3, 2))
    fast = torchweld.optimize(model.eval())
    with torch.no_grad():
        fast(torch.randn(4, 16))
    return torchweld.explain(fast)


def test_the_summary_fits_a_screen_and_groups_repeated_layers(report):
    lines = str(report).splitlines()
    assert (
        len(lines) <= 24 and max(map(len, lines)) <= 100 and len(report.table().splitlines()) > len(report.steps) > 60
    )
    assert f"{len(report.fallbacks)} fell back" in lines[1] and "Fallbacks, and what to do:" in lines
    (layers,) = [kind for kind in summary.by_kind(report.steps) if "relu" in kind.operators]
    assert (len(layers.steps), layers.modules) == (30, "*.0")
    shares = [each.share for each in summary.by_reason(report.steps)]
    assert shares == sorted(shares, reverse=True) and summary.by_reason(report.steps)[0].advice in str(report)


def test_the_time_before_the_steps_is_shown(report):
    assert list(report.preparation) == ["capturing", "planning", "compiling", "packing"]
    assert all(report.to_dict()["preparation"][kind] > 0 for kind in ("capturing", "planning", "packing"))
    assert "Besides: capturing " in str(report)


def test_names_stay_text(report):
    page, escaped = _Page(report.to_html(NAME)), NAME.replace("\x1b", "\\x1b")
    assert escaped in page.text and escaped in report.table()
    assert all("\x1b" not in text for text in (str(report), report.table(), report.to_html()))
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in page.tags)


def test_the_charts_have_a_bar_for_each_module_and_each_rated_step(report):
    tags = _Page(report._repr_html_()).tags
    first, second = (at for at, (tag, _) in enumerate(tags) if tag == "svg")
    counts = [sum(tag == "rect" for tag, _ in part) for part in (tags[first:second], tags[second:])]
    assert counts == [len({step.module for step in report.steps}), sum(bool(step.peak) for step in report.steps)]


def test_a_model_that_has_not_run():
    report = torchweld.explain(torchweld.optimize(nn.Linear(2, 2)))
    assert str(report).startswith("Nothing has run yet") and "Nothing has run yet" in report.to_html()
