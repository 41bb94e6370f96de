"""`make chaos`: the fault campaign, on each kind of store."""

import argparse
import tempfile
from pathlib import Path

from tests.chaos import campaign
from tests.cluster import Cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--store", choices=["postgresql", "sqlite"])
parser.add_argument("--decks", type=int, default=3, help="how often each fault comes")
parser.add_argument("--calm-rounds", type=int, default=5, help="after each fault")
parser.add_argument("--only", default="", help="a part of the faults' names")
parser.add_argument("--seed", type=int, default=1)
options = vars(parser.parse_args())
for store in [chosen] if (chosen := options.pop("store")) else ["postgresql", "sqlite"]:
    print(f"\n== {store}", flush=True)
    with tempfile.TemporaryDirectory() as scratch, Cluster(Path(scratch)) as cluster:
        campaign.run(cluster, store == "postgresql", **options)
