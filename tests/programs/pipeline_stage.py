"""One of two pipeline stages with the same block. Each is on the first GPU of its machine.

The later stage has posted a receive, so a wait for its device spins until the earlier one has sent.
"""

import ctypes
import sys
import threading
import time
from pathlib import Path

import torch
from probe import report

meeting, is_later = Path(sys.argv[1]), sys.argv[2] == "later"
libc, received, synchronize = ctypes.CDLL(None), ctypes.c_int(), torch._C._cuda_synchronize
libc.pthread_spin_init(ctypes.byref(received), 0)


def wait_for(name):
    while not (meeting / name).exists():
        time.sleep(0.05)


def receive():
    wait_for("sent")
    libc.pthread_spin_unlock(ctypes.byref(received))


def synchronize_after_the_receive():
    (meeting / "blocked").touch()
    libc.pthread_spin_lock(ctypes.byref(received))
    libc.pthread_spin_unlock(ctypes.byref(received))
    synchronize()


torch._C._cuda_synchronize = synchronize_after_the_receive
block = torch.nn.Linear(1024, 1027, bias=False, device="cuda", dtype=torch.bfloat16)
if is_later:
    wait_for("ready")
    libc.pthread_spin_lock(ctypes.byref(received))
    threading.Thread(target=receive, daemon=True).start()
else:
    (meeting / "ready").touch()
    wait_for("blocked")
with torch.no_grad():
    torch.compile(block)(torch.empty(2048, 1024, device="cuda", dtype=torch.bfloat16))
(meeting / "sent").touch()
report()
