"""The example's job on a local Ray, in which one worker dies: `python ray_job.py FOLDER`."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import ray
import torch
from embed_parquet import Embedder, embed

import torchweld


class Mortal(Embedder):
    def __call__(self, batch):
        result, folder = super().__call__(batch), Path(self.model.forward.file.path).parent
        mapped = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if ".packed" in line}
        facts = [sorted(mapped), torch.get_num_threads(), torchweld.explain(self.model).native_share]
        (folder / f"worker-{os.getpid()}").write_text(json.dumps(facts))
        with suppress(FileExistsError):
            (folder / "killed").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return result


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a namespace with loopback alone"
    folder = Path(sys.argv[1])
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=200 << 20)
    embed(folder / "texts", folder / "embedded", folder / "model.weld", "text", 2, Mortal)
