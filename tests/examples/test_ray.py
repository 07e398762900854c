import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer

HERE = Path(__file__).parent
NAME = "sentence-transformers/all-MiniLM-L6-v2"
# The job is the first process of its own namespaces, so none of Ray's outlives it.
ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.skipif(not find_spec("ray") and sys.version_info >= (3, 15), reason="Ray has no wheel for this Python")
def test_every_row_comes_back_once_though_a_worker_is_killed(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from examples.embed_parquet import save_model

    texts = [None if at == 7 else f"Row {at} says {'naïve ' * (at % 5)}things." for at in range(1200)]
    (tmp_path / "texts").mkdir()
    for start in range(0, len(texts), 300):
        part = pa.table({"id": range(start, start + 300), "text": texts[start : start + 300]})
        pq.write_table(part, tmp_path / "texts" / f"{start}.parquet")
    save_model(NAME, tmp_path / "model.weld")

    path = os.pathsep.join([str(HERE.parents[1] / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    command = [*ALONE, sys.executable, HERE / "ray_job.py", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]

    rows = pq.read_table(tmp_path / "embedded").sort_by("id").to_pydict()
    assert rows["id"] == list(range(len(texts))) and rows["text"] == texts and rows["embedding"].pop(7) is None
    expected = SentenceTransformer(NAME, device="cpu").encode([*filter(None, texts)], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(rows["embedding"]), expected, rtol=0, atol=1e-5)
    workers = [json.loads(each.read_text()) for each in tmp_path.glob("worker-*")]
    assert (tmp_path / "killed").exists() and len(workers) >= 2
    assert set.intersection(*(set(mapped) for mapped, _, _ in workers)), "the workers share no file of weights"
    assert all(threads == 1 and share > 0.99 for _, threads, share in workers)
