import { bytes, clockTime, originalOf } from "@jupyter-gpuext/hub-client";
import type { Session, Step } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { serverRoot } from "../connection";
import { useFetched, useServices } from "../context";
import { fullPath, underRoot } from "../paths";
import { Awaited, Button } from "./parts";

const SHOWN = 50;
const FILTERED_FROM = 8;

export function Conflicts({ session }: { session: Session }): React.ReactElement {
  const { actions } = useServices();
  const conflicts = session.conflicts ?? [];
  const row = (copy: string) => {
    const both = [originalOf(copy), copy].map((path) => fullPath(session.folder, path));
    return (
      <li key={copy} aria-label={`Conflict ${originalOf(copy)}`}>
        <div>
          <p>{originalOf(copy)}</p>
          <p className="gpuext-faint">The box's: {copy}</p>
          <div className="gpuext-buttons">
            {underRoot(serverRoot(), both[0]!) && <Button onClick={() => actions.open(...both)}>Open both</Button>}
            <Button onClick={() => actions.keep(session, copy, "original")}>Keep mine</Button>
            <Button onClick={() => actions.keep(session, copy, "copy")}>Keep the box's</Button>
          </div>
        </div>
      </li>
    );
  };
  return (
    <>
      <p className="gpuext-faint">{session.folder}</p>
      <p>
        {conflicts.length
          ? "Both sides changed these. The one that you do not keep goes to the trash."
          : "No conflicts."}
      </p>
      <ul className="gpuext-rows gpuext-scroll">{conflicts.map(row)}</ul>
      {session.box_id && <Button onClick={() => actions.sync(session)}>Sync now</Button>}
    </>
  );
}

export function Trash({ session }: { session: Session }): React.ReactElement {
  const { store, actions } = useServices();
  const list = async () => (await store.client.act(session.id, "trash")).trash;
  const fetched = useFetched(list, `${session.checkpoint?.id} ${session.state} ${session.conflicts?.length}`);
  return (
    <Awaited fetched={fetched} doing="Looking in the trash">
      {(files) => (
        <FileList
          name="Trash"
          none="It keeps what a box deletes or overwrites, for a week."
          reload={fetched.reload}
          rows={files.map((file) => ({
            path: file.path,
            detail: `${clockTime(file.replaced, Date.now())} · ${bytes(file.bytes)}`,
            button: <Button onClick={() => actions.putBack(session, file).then(fetched.reload)}>Restore</Button>,
          }))}
        />
      )}
    </Awaited>
  );
}

export function BoxFiles({ session }: { session: Session }): React.ReactElement {
  const { store, actions } = useServices();
  const list = async () => (await store.client.act(session.id, "files")).files;
  const fetched = useFetched(list, `${session.checkpoint?.id} ${!!session.box_id}`);
  const taking = ({ verb }: Step) => (verb === "wake" ? () => actions.wake(session) : undefined);
  return (
    <Awaited fetched={fetched} doing="Listing the files" taking={taking}>
      {(files) => (
        <FileList
          name="The box's own files"
          none="No cell has left a file outside the project, or at an ignored path in it."
          reload={fetched.reload}
          rows={files.map(({ path, kind, bytes: size, not_kept }) => ({
            path,
            detail: not_kept ? `Not kept: ${not_kept}` : kind === "file" ? bytes(size) : kind,
            button: !not_kept && <Button onClick={() => actions.fetch(session, path)}>Fetch…</Button>,
          }))}
        />
      )}
    </Awaited>
  );
}

interface FileListProps {
  name: string;
  none: string;
  rows: { path: string; detail: string; button: React.ReactNode }[];
  reload: () => void;
}

function FileList({ name, none, rows, reload }: FileListProps): React.ReactElement {
  const [wanted, setWanted] = React.useState("");
  const found = rows.filter(({ path }) => path.toLowerCase().includes(wanted.trim().toLowerCase()));
  return (
    <>
      {!rows.length && <p className="gpuext-faint">{none}</p>}
      {(rows.length >= FILTERED_FROM || wanted) && (
        <label className="gpuext-field">
          Part of a name
          <input value={wanted} spellCheck={false} onChange={(event) => setWanted(event.target.value)} />
        </label>
      )}
      <ul className="gpuext-rows gpuext-scroll" aria-label={name}>
        {found.slice(0, SHOWN).map(({ path, detail, button }, index) => (
          <li key={`${path} ${index}`}>
            <div>
              <p>{path}</p>
              <p className="gpuext-faint">{detail}</p>
            </div>
            {button}
          </li>
        ))}
      </ul>
      {found.length > SHOWN && <p className="gpuext-faint">And {(found.length - SHOWN).toLocaleString()} more.</p>}
      <Button onClick={reload}>Refresh</Button>
    </>
  );
}
