"""CUDA's own objects, in `dumps` and in a fingerprint."""

import torch
from probe import report

import cachekit
from cachekit_plugins.fingerprints.code import fingerprint

PROPERTIES = torch.cuda.get_device_properties(0)
copy = cachekit.loads(cachekit.dumps(PROPERTIES))
refused = []
for handle in (torch.cuda.Stream(), torch.cuda.Event(), torch.cuda.MemPool()):
    try:
        cachekit.dumps([handle])
    except cachekit.Refused:
        refused.append(type(handle).__name__)
report(
    original=[PROPERTIES.name, PROPERTIES.major],
    copied=[copy.name, copy.major],
    refused=refused,
    uuid=str(PROPERTIES.uuid),
    **{
        "by model": fingerprint(lambda: PROPERTIES.multi_processor_count),
        "by card": fingerprint(lambda: PROPERTIES.uuid),
    },
)
