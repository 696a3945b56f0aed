import { hourly, totalPerHour, usd } from "@jupyter-gpuext/hub-client";
import type { CostReport, Spend as Row } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { useFetched, useHub, useServices } from "../context";
import { Awaited, Facts } from "./parts";

const DAYS = 30;

export function Spend(): React.ReactElement {
  const { store } = useServices();
  const { sessions, fetchedAtMs } = useHub();
  const fetched = useFetched(() => store.client.cost(`${DAYS}d`), String(fetchedAtMs));
  const report = ({ total, overall, by_day, by_session, by_provider, this_month, monthly_cap, range }: CostReport) => (
    <>
      <p className="gpuext-headline">
        <strong>{usd(total)}</strong> <span className="gpuext-faint">in the last {DAYS} days, estimated</span>
      </p>
      {total > 0 ? (
        <DayChart rows={by_day} />
      ) : (
        <p className="gpuext-faint">Nothing has been spent. Each day will show here.</p>
      )}
      <Facts
        facts={[
          ["Now", hourly(totalPerHour(sessions ?? []))],
          ["This month", usd(this_month) + (monthly_cap === null ? "" : ` of ${usd(monthly_cap)}`)],
          ["Range, as boxes ended unseen", !!range && `${usd(range.low)} to ${usd(range.high)}`],
          ["Stopped disks", overall.disk > 0 && usd(overall.disk)],
          ["Saved by sleep", overall.saved_by_sleep > 0 && usd(overall.saved_by_sleep)],
          ["Saved by spot", overall.saved_by_spot > 0 && usd(overall.saved_by_spot)],
        ]}
      />
      <Breakdown by="session" rows={by_session} />
      <Breakdown by="provider" rows={by_provider} />
    </>
  );
  return (
    <Awaited fetched={fetched} doing="Adding up">
      {report}
    </Awaited>
  );
}

function DayChart({ rows }: { rows: Row[] }): React.ReactElement {
  const now = new Date();
  const days = Array.from({ length: DAYS + 1 }, (_, index) => {
    const date = new Date(now.getFullYear(), now.getMonth(), now.getDate() - DAYS + index);
    const day = new Date(date.getTime() - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, 10);
    const name = date.toLocaleDateString(undefined, { month: "short", day: "numeric" });
    return { name, total: rows.find((row) => row.day === day)?.total ?? 0 };
  });
  const most = Math.max(...days.map((day) => day.total), 0.01);
  const label = days.filter((day) => day.total).map((day) => `${day.name}: ${usd(day.total)}`);
  return (
    <figure className="gpuext-chart">
      <p className="gpuext-faint">{usd(most)} a day</p>
      <svg
        viewBox={`0 0 ${days.length} 1`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`Spend by day. ${label.join(", ")}`}
      >
        {days.map(({ name, total }, index) => {
          const height = total && Math.max(total / most, 0.02);
          return (
            <rect key={name} x={index + 0.15} y={1 - height} width={0.7} height={height}>
              <title>{`${name}: ${usd(total)}`}</title>
            </rect>
          );
        })}
      </svg>
      <figcaption className="gpuext-line gpuext-faint">
        <span>{days[0]?.name}</span> <span>today</span>
      </figcaption>
    </figure>
  );
}

function Breakdown({ by, rows }: { by: "session" | "provider"; rows: Row[] }): React.ReactElement | null {
  const spent = rows.filter((row) => row.total > 0);
  if (!spent.length) return null;
  return (
    <section aria-label={`By ${by}`}>
      <h3>By {by}</h3>
      <ul className="gpuext-rows">
        {spent.map((row, index) => (
          <li key={index}>
            <div className="gpuext-clipped">{row[by]}</div>
            <span className="gpuext-faint">{row.hours.toFixed(1)} h</span>
            <span>{usd(row.total)}</span>
          </li>
        ))}
      </ul>
    </section>
  );
}
