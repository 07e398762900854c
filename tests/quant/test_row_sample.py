import torch

from tests.support.harness import thread_count
from torchweld._quant import correlations


def test_the_sample_is_the_same_on_any_threads_and_in_any_batches(monkeypatch):
    monkeypatch.setattr(correlations, "_MOST_ROWS", 512)
    rows, samples = torch.randn(8192, 96, generator=torch.Generator().manual_seed(0)), []
    for threads, batch in ((1, 1), (4, 8192), (4, 4096), (2, 1000)):
        sample = correlations.RowSample(96)
        with thread_count(threads):
            for part in rows.split(batch):
                sample.add(part)
        samples.append(sample._rows)
    assert all(torch.equal(each, samples[0]) for each in samples[1:])
