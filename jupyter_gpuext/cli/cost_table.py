"""`cost` as text and as CSV."""

from __future__ import annotations

import csv
import io

from ..model.cost import AMOUNTS, CostReport, RentOrBuy, Spend
from ..model.text import counted, printable
from ..model.units import format_duration, format_price
from .render import table

MOST_ROWS = 14
_STEPS = {1: "second", 60: "minute", 3600: "hour"}


def cost_text(report: CostReport) -> str:
    if not report.rows:
        return "Nothing has been spent." + " So there is no usage to set a purchase against." * bool(report.rent_or_buy)
    overall = report.overall
    cap = "" if report.monthly_cap is None else f", of a cap of {report.monthly_cap:.2f}"
    steps = [
        _STEPS.get(one.billing_step_seconds or 1) or format_duration(one.billing_step_seconds)
        for one in report.by_provider
    ]
    parts = [
        f"An estimate: {report.total:.2f} USD, without taxes and transfer. This month: {report.this_month:.2f}{cap}.",
        _table("SESSION", report.by_session[:MOST_ROWS], len(report.by_session)),
        _table("PROVIDER", report.by_provider, 0, steps),
        _table("DAY", report.by_day[-MOST_ROWS:], len(report.by_day)),
    ]
    lines = [
        f"Still billed: {one.box_id} of {one.session}, at {format_price(one.price_per_hour)} USD an hour"
        if one.kind == "compute"
        else f"Still billed: the disk of {one.box_id} of {one.session}, at {24 * one.price_per_hour:.2f} USD a day"
        for one in report.billed_now
    ]
    if doubt := report.range:
        lines.append(
            f"The real total is between {doubt.low:.2f} and {doubt.high:.2f} USD: "
            f"the laptop did not see the end of {counted(doubt.unseen_ends, 'run')} of a box."
        )
    lines.append(f"Idle sleep saved about {overall.saved_by_sleep:.2f} USD, and spot {overall.saved_by_spot:.2f}.")
    if overall.volumes:
        lines.append("A volume counts here while a box has it. Its provider bills it at other times too.")
    lines.append(
        _rent_or_buy(report.rent_or_buy) if report.rent_or_buy else "Rent or buy? Add --buy with a GPU's price."
    )
    return "\n\n".join([*parts, printable("\n".join(lines))])


def cost_csv(report: CostReport) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["day", "session", "provider", "billing_step_seconds", *AMOUNTS])
    for row in report.rows:
        names = [_inert(name or "") for name in (row.day, row.session, row.provider)]
        writer.writerow([*names, row.billing_step_seconds, *(f"{getattr(row, name):.6f}" for name in AMOUNTS)])
    return text.getvalue().rstrip("\n")


def _inert(text: str) -> str:
    """Quote text that a spreadsheet would take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text.startswith(("\t", "\n")) else text


def _table(heading: str, rows: list[Spend], of: int, steps: list[str] | None = None) -> str:
    lines = [[heading, "HOURS", "COMPUTE", "STOPPED DISK", "VOLUMES", "TOTAL", *["BILLED BY THE"] * bool(steps)]]
    for index, row in enumerate(rows):
        amounts = (row.hours, row.compute, row.disk, row.volumes, row.total)
        name = row.session or row.provider or row.day or ""
        lines.append([name, *(f"{amount:.2f}" for amount in amounts), *(steps or [])[index : index + 1]])
    return table(lines) + f"\n… and {of - len(rows):,} more, which --csv lists" * (of > len(rows))


def _rent_or_buy(choice: RentOrBuy) -> str:
    usage = (
        f"Going by the last {counted(round(choice.days), 'day')}, you rent {choice.hours_per_month:.1f} hours "
        f"a month for {choice.rent_per_month:.2f} USD."
    )
    if choice.months_to_pay_off is None:
        return f"{usage} A purchase would never pay for itself."
    months = choice.months_to_pay_off
    after = f"{months:.1f} months" if months < 24 else f"{months / 12:,.1f} years"
    return f"{usage} A GPU at {choice.purchase_price:,.2f} USD pays for itself in {after}, before power and resale."
