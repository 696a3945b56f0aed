import { hourly, usd } from "@jupyter-gpuext/hub-client";
import type { CostReport, LogLine, Spend } from "@jupyter-gpuext/hub-client";

export const DAYS = 30;
const BAR = 30;

export function costText(report: CostReport): string {
  const section = (by: "day" | "session" | "provider", rows: Spend[]) => {
    const most = Math.max(...rows.map((row) => row.total), 0.01);
    const width = Math.max(...rows.map((row) => row[by]?.length ?? 0));
    const line = (row: Spend) =>
      `  ${(row[by] ?? "").padEnd(width)}  ${usd(row.total).padStart(9)}  ${row.hours.toFixed(1).padStart(6)} h  ${"█".repeat(Math.ceil((BAR * row.total) / most))}`;
    return rows.length ? ["", `By ${by}`, ...rows.map(line)] : [];
  };
  const { overall, monthly_cap: cap } = report;
  return [
    `${usd(report.total)} in the last ${DAYS} days, and ${usd(report.this_month)}${cap === null ? "" : ` of ${usd(cap)}`} this month. This is an estimate.`,
    ...(report.range
      ? [`It is between ${usd(report.range.low)} and ${usd(report.range.high)}, as boxes ended unseen.`]
      : []),
    `Sleep saved ${usd(overall.saved_by_sleep)}, and spot ${usd(overall.saved_by_spot)}.`,
    ...report.billed_now.map((one) => `Billed now: ${one.session}, ${one.kind}, ${hourly(one.price_per_hour)}`),
    ...section("day", report.by_day),
    ...section("session", report.by_session),
    ...section("provider", report.by_provider),
    "",
  ].join("\n");
}

export function logText(lines: LogLine[]): string {
  return lines.map(({ time, text }) => `${time} ${text}\n`).join("");
}
