import * as React from "react";
import { useHub, useServices } from "../context";
import { Sentence } from "../dialogs";
import { Button } from "./parts";

/** Those that another front end is asking, or none. They wait here, and interrupt nothing. */
export function Questions(): React.ReactElement {
  const { actions } = useServices();
  const { prompts } = useHub();
  return (
    <>
      {prompts.map(
        ({ prompt }) =>
          prompt && (
            <section key={prompt.id} className="gpuext-note" data-kind="warning" aria-label="Question">
              <p>
                <Sentence text={prompt.text} />
              </p>
              <Button onClick={() => actions.asked.has(prompt.id) || actions.answer(prompt)}>Answer…</Button>
            </section>
          ),
      )}
    </>
  );
}
