import sys
from pathlib import Path

import torch
from probe import report
from torch._dynamo.utils import counters

torch.compiler.config.job_id = "job"
torch._dynamo.config.automatic_dynamic_remote_pgo = sys.argv[1] == "on" or None

# Under one name on every machine, since a profile knows a function by its file.
Path("model.py").write_text(source := "def function(x): return x @ x")
exec(compile(source, "model.py", "exec"), scope := {})
compiled = torch.compile(scope["function"])
for size in (4, 5, 6):
    compiled(torch.randn(size, size))
report(graphs=counters["stats"]["unique_graphs"], traced=counters["stats"]["calls_captured"])
