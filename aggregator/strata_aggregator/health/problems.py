"""What is wrong with a host, in words, and which hosts need a look."""

from strata_aggregator.state.fleet import Fleet
from strata_aggregator.state.host import Host
from strata_fleet.v1 import gpu_pb2, health_pb2, host_pb2


def describe(finding: health_pb2.Finding) -> str:
    return (f"GPU {finding.gpu}: " if finding.HasField("gpu") else "") + finding.evidence


def severity_word(finding: health_pb2.Finding) -> str:
    words = {health_pb2.SEVERITY_CRITICAL: "critical", health_pb2.SEVERITY_WARNING: "warning"}
    return words.get(finding.severity, "info")


def problems(host: Host, store_id: str, now: float) -> list[str]:
    found = [conflict] if (conflict := host.conflict(now)) else []
    if host.refusal:
        found.append(f"its samples are refused: {host.refusal}")
    if not host.is_live(now):
        return found
    if host.store_id != store_id:
        found.append(
            "its agent serves another control store, so this aggregator cannot grant launches for it"
        )
    found += _unread(host)
    for finding in host.findings:
        if finding.kind != "gpu_lost" and is_fault(finding):
            found.append(f"{describe(finding)}. {finding.remedy}")
    return found


def _unread(host: Host) -> list[str]:
    failing = {s.name: s.reason for s in host.sample.sources[:] if s.state == host_pb2.SOURCE_STATE_FAILING}
    found = [f"{name}: {reason}" for name, reason in failing.items()]
    for gpu in host.sample.gpus[:]:
        if gpu.problem and "gpu" not in failing:
            lost = " is lost" if gpu.state == gpu_pb2.GPU_STATE_LOST else ""
            found.append(f"GPU {host.gpu_indices.get(gpu.uuid, gpu.uuid)}{lost}: {gpu.problem}")
    return found


def is_fault(finding: health_pb2.Finding) -> bool:
    return finding.severity != health_pb2.SEVERITY_INFO


def notable(fleet: Fleet, now: float) -> list[Host]:
    """By name, the hosts that are not live, or have a problem or a finding. The rest cost one comparison."""
    found = []
    for host in [host for host in fleet.in_order if now >= host.plain_until]:
        if (
            not host.is_live(now)
            or host.findings
            or host.sample.findings
            or problems(host, fleet.store_id, now)
        ):
            found.append(host)
        else:
            host.plain_until = host.fresh_until
    return found


def unwell(fleet: Fleet, now: float) -> dict[Host, list[str]]:
    """By name, the hosts that are not live or have problems."""
    found = {host: problems(host, fleet.store_id, now) for host in notable(fleet, now)}
    return {host: wrong for host, wrong in found.items() if wrong or not host.is_live(now)}
