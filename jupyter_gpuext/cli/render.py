"""Reports as plain text, which reads the same in a terminal, a notebook and a log."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..model.api import CheckpointInfo, GpuHolder, GuardInfo, Holding, Job, LogLine, SessionInfo, StoppedBox, Usage
from ..model.text import counted, printable, some, with_reasons
from ..model.units import format_bytes, format_duration, format_price, parse_timestamp

LARGE_BYTES = 1_000_000


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(printable(line.rstrip()) for line in lines)


def session_card(info: SessionInfo) -> str:
    rows = []
    if info.box_id:
        rows.append(("box", info.box_id + (f" ({info.hardware})" if info.hardware else "")))
    if info.workers:
        rows.append(("other nodes", ", ".join(info.workers)))
    if info.shared_with:
        rows.append(("shared with", ", ".join(info.shared_with)))
    if offer := info.offer:
        rows.append(("rented from", ", ".join(filter(None, [offer.provider, offer.region, "spot" * offer.spot]))))
    rows += [("stopped", _stopped(box)) for box in info.stopped]
    if info.folder:
        rows.append(("folder", info.folder))
    if info.remote_folder:
        rows.append(("on the box", info.remote_folder))
    if info.running:
        rows.append(("running", "; ".join(map(_job, info.running))))
    if info.usage:
        rows.append(("in use", _usage(info.usage)))
    if info.usage and info.usage.gpu_holders:
        rows.append(("GPU memory", _gpu_memory(info.usage.gpu_holders)))
    if info.forwards:
        rows.append(("ports", ", ".join(f"{one.port} at http://localhost:{one.local}" for one in info.forwards)))
    if info.box_id and info.ssh_host:
        rows.append(("ssh", f"{info.ssh_host}, in {info.ssh_config}"))
    budget = "" if info.budget is None else f" of {info.budget:.2f}"
    rows.append(("cost", f"{info.cost:.2f}{budget} USD so far, at {format_price(info.price_per_hour)} an hour"))
    if info.box_id:
        rows.append(("sleeps", _sleeps(info)))
    if info.guard:
        rows.append(("guard", _guard(info.guard)))
    if saved := info.checkpoint:
        held = ", ".join(filter(None, [counted(len(saved.variables), "variable"), saved.loop]))
        rows.append(("checkpoint", f"{saved.id}, {age(saved.created)}, {held}"))
        if not saved.safe:
            since_s = info.last_safe_seconds
            rows.append(("last safe one", "none" if since_s is None else f"{format_duration(since_s)} ago"))
    if info.run:
        rows.append(("detached run", info.run))
    if info.not_run:
        rows.append(("never ran", some(info.not_run)))
    if info.box_id or info.at_risk:
        rows.append(("at risk", "; ".join(info.at_risk) or "nothing"))
    if info.hint:
        rows.append(("hint", info.hint))
    if info.problem:
        rows.append(("problem", info.problem))
    return f"{info.name}: {info.state.value}, {info.target}\n{table(rows, '  ')}"


def checkpoints(infos: Sequence[CheckpointInfo]) -> str:
    if not infos:
        return "No checkpoints yet."
    rows = [("ID", "MADE", "SIZE", "NEW", "SAFE", "VARIABLES")]
    for info in infos:
        names = some(info.variables, 6) or "none"
        large = [f"{held} {format_bytes(size)}" for held, size in info.sizes.items() if size >= LARGE_BYTES]
        names += f"; largest: {'; '.join(large[:2])}" if large else ""
        names += f"; {format_bytes(info.remade_bytes)} is made again" if info.remade_bytes else ""
        names += f"; made at {info.loop}" if info.loop else ""
        names += f"; after {last_cell(info)}" if info.cell_line else ""
        if info.skipped:
            names += f"; not saved: {with_reasons(info.reasons, 2)}"
        sizes = format_bytes(info.bytes), format_bytes(info.new_bytes)
        rows.append((info.id, age(info.created), *sizes, "yes" if info.safe else "not yet", names))
    return table(rows)


def last_cell(info: CheckpointInfo) -> str:
    """Its number and first line, if they are known."""
    return " ".join(filter(None, [f"[{info.cell_count}]" * bool(info.cell_count), info.cell_line]))


def holdings(found: Sequence[Holding]) -> str:
    fates = {"freed": "freed", "frees": "would go", "asks": "goes only if you agree", "kept": "kept"}
    rows = [("WHERE", "SESSION", "WHAT", "TAKES", "")]
    for one in found:
        takes = f"{one.usd_per_day:.2f} USD a day" if one.bytes is None else format_bytes(one.bytes)
        rows.append((one.place, one.session or "", one.what, takes, fates[one.fate]))
    return table(rows) if found else ""


def log(lines: Sequence[LogLine]) -> str:
    return "\n".join(f"{parse_timestamp(line.time).astimezone():%Y-%m-%d %H:%M:%S}  {line.text}" for line in lines)


def _usage(usage: Usage) -> str:
    def share(used: float | None, total: float | None) -> str:
        return "?" if used is None or not total else f"{format_bytes(used)} of {format_bytes(total)}"

    percents = "/".join("?" if gpu.percent is None else f"{gpu.percent:.0f}" for gpu in usage.gpus)
    used = sum(gpu.memory_used or 0 for gpu in usage.gpus)
    total = sum(gpu.memory_total or 0 for gpu in usage.gpus)
    parts = [f"GPU {percents}% with {share(used, total)}"] * bool(usage.gpus)
    parts += [f"CPU {usage.cpu_percent:.0f}%", f"memory {share(usage.memory_used, usage.memory_total)}"]
    return ", ".join([*parts, f"disk {share(usage.disk_used, usage.disk_total)}"])


def _job(job: Job) -> str:
    where = {"shell": "from `shell`", "terminal": "in a terminal"}
    return f"{job.name} ({where[job.kind]}, pid {job.pid})" if job.kind in where else f"{job.kind} {job.name}"


def _gpu_memory(holders: Sequence[GpuHolder]) -> str:
    strangers = {"other": "other processes", "unknown": "processes whose owner the box cannot tell"}
    held: dict[str, list[float | None]] = {}
    for one in sorted(holders, key=lambda one: (not one.session, -(one.bytes or 0))):
        who = f"{one.name} of {one.session}" if one.session else strangers.get(one.owner, "")
        held.setdefault(who, []).append(one.bytes)
    sizes = {who: "?" if None in parts else format_bytes(sum(filter(None, parts))) for who, parts in held.items()}
    return "; ".join(f"{size} by {who}" for who, size in sizes.items())


def _guard(guard: GuardInfo) -> str:
    if guard.state != "armed":
        return "UNGUARDED" if guard.state == "unguarded" else "arming"
    if "destroy" in guard.ways and guard.work_is_home:
        return "armed: if the laptop went away now, it would destroy the box"
    if "stop" in guard.ways:
        return "armed: if the laptop went away now, it would stop the box and keep its disk"
    return "armed: until the work is home, it holds the box, and destroys it only after --away or at a limit"


def _stopped(box: StoppedBox) -> str:
    left_s = box.destroyed_in_seconds
    until = "until its work is home or `down`" if left_s is None else f"for {format_duration(left_s)} more"
    return f"{box.box_id}: the disk is billed at {24 * box.price_per_hour:.2f} USD a day, {until}"


def _sleeps(info: SessionInfo) -> str:
    if info.idle_seconds is None:
        return "never, since --idle is off"
    if info.sleeps_in_seconds is None:
        return f"after {format_duration(info.idle_seconds)} idle"
    return f"in {format_duration(info.sleeps_in_seconds)}, if idle"


def age(timestamp: str) -> str:
    return f"{format_duration(max(0, time.time() - parse_timestamp(timestamp).timestamp()))} ago"
