import { PLACES } from "@jupyter-gpuext/hub-client";
import type { Place } from "@jupyter-gpuext/hub-client";
import * as React from "react";
import { useServices } from "../context";
import { Button } from "./parts";

/** Where cells can run with nothing rented. */
export function OtherPlaces(): React.ReactElement {
  const { attachTo } = useServices().moves;
  return (
    <>
      {Object.entries(PLACES).map(([place, { name }]) => (
        <Button key={place} onClick={() => attachTo(place as Place)}>
          Use {name}…
        </Button>
      ))}
      <Button onClick={() => attachTo("local")}>Try it on this machine</Button>
    </>
  );
}
