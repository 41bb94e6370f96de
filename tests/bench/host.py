"""What runs on a user's own machine: the agent, and `strata gate`."""

import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.bench.measure import cores, mebibytes, ratio, spread
from tests.cluster import TRAIN, eventually, free_port
from tests.doubles import engines
from tests.doubles.engine_server import EngineServer
from tests.doubles.nvml import MIB, NvmlDouble
from tests.e2e.servers import get, running

RULE = '[[job]]\nname = "job"\nprocess = "train.py"\nprogress = "h.jsonl"\n'


def agent(cluster):
    nvml, port, over = NvmlDouble(cluster.folder / "nvml.txt", 8), free_port(), threading.Event()
    environment = [f"{name}={value}" for name, value in nvml.environment().items()]
    exporter = [Path(sys.executable).with_name("nvitop-exporter"), "--port", str(port), "--interval", "1"]
    cluster.start_aggregator()

    def scrape():
        while not over.wait(1):
            get(f"http://127.0.0.1:{port}/metrics")

    def idle(count):
        host.start("sh", "-c", f"for n in $(seq {count}); do sleep 999 & done; wait")
        time.sleep(8)

    with EngineServer(engines.vllm) as server:
        host = cluster.add_host("a", f'{RULE}[[server]]\nurl = "{server.url}"', nvml.environment())
        pids = [host.start(*TRAIN, "h.jsonl"), *(host.start("tail", "-f", "/dev/null") for _ in range(15))]
        for n in range(8):
            nvml.set(n, compute=f"{pids[2 * n]} {MIB} {pids[2 * n + 1]} {MIB}")
        idle(100)
        [few] = cores(host.agent)
        with running("env", *environment, *exporter, ready=f"http://127.0.0.1:{port}/metrics") as peer:
            threading.Thread(target=scrape, daemon=True).start()
            idle(900)
            ours, theirs = cores(host.agent, peer, seconds=20)
            assert "process_gpu_memory" in get(f"http://127.0.0.1:{port}/metrics")
            assert cluster.job("job")["step"] and cluster.status()["services"]
            print(f"agent: {spread(ours, 100)} % of a core, {mebibytes(host.agent):.0f} MiB")
            print(f"nvitop: {spread(theirs, 100)} %, {mebibytes(peer):.0f} MiB; ratio {ratio(ours, theirs)}")
            over.set()
        with (cluster.folder / "h.jsonl").open("a") as log:
            log.write('{"step": 1}\n' * 10**5)
            log.flush()
            [short] = cores(host.agent, seconds=3)
            log.write('{"step": 1}\n' * 10**7)
        [long] = cores(host.agent, seconds=3)
        print(f"ten times the processes: {ratio(ours, few)}; a hundred times the log: {ratio(long, short)}")


def gate(cluster):
    cluster.start_aggregator()
    cluster.add_host("a", RULE)
    eventually(lambda: cluster.run("gate", "job").returncode == 0)
    ours, floor = [], []
    for _ in range(15):
        began = time.monotonic()
        assert cluster.run("gate", "job").returncode == 0
        ours.append((middle := time.monotonic()) - began)
        subprocess.run([sys.executable, "-c", "import grpc"], check=True)
        floor.append(time.monotonic() - middle)
    print(f"gate: {spread(ours, 1000, 0)} ms; grpc {spread(floor, 1000, 0)}; ratio {ratio(ours, floor)}")
