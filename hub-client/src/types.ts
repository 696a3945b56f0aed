import type { components } from "./schema.js";

export type Schemas = components["schemas"];
export type CellRun = Schemas["CellRun"];
export type Checkpoint = Schemas["CheckpointInfo"];
export type CostReport = Schemas["CostReport"];
export type Hint = Schemas["Hint"];
export type HubEvent = Schemas["Event"];
export type LogLine = Schemas["LogLine"];
export type Offer = Schemas["OfferInfo"];
export type OfferList = Schemas["OfferList"];
export type Outcome = Schemas["Outcome"];
export type OwnFile = Schemas["OwnFile"];
export type Prompt = Schemas["Prompt"];
export type Provider = Schemas["ProviderInfo"];
export type Session = Schemas["SessionInfo"];
export type Spend = Schemas["Spend"];
export type Step = Schemas["Step"];
export type TrashedFile = Schemas["TrashedFile"];
export type Usage = Schemas["Usage"];

/** What each action on a session takes. */
export interface Actions {
  set: Schemas["SetRequest"];
  interrupt: Schemas["Action"];
  sleep: Schemas["Action"];
  wake: Schemas["Action"];
  checkpoint: Schemas["Action"];
  restore: Schemas["RestoreRequest"];
  drill: Schemas["DrillRequest"];
  sync: Schemas["Action"];
  conflict: Schemas["ConflictRequest"];
  trash: Schemas["TrashRequest"];
  files: Schemas["FilesRequest"];
  forward: Schemas["ForwardRequest"];
  detach: Schemas["DetachRequest"];
  down: Schemas["Action"];
}
