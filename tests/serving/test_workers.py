import subprocess
import sys
from pathlib import Path


def test_forked_and_spawned_workers_use_all_their_threads_and_leave_the_parent_working():
    script = Path(__file__).with_name("workers.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
