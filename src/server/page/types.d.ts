// The parts of the API's bodies that the page reads. /openapi.json describes them in full.

export type Role = "read" | "steer" | "edit";
export interface Access { name: string | null; role: Role }
export interface ClusterStatus { instances: Member[]; topologies: TopologySummary[]; attention: Attention[] }
export interface Attention { kind: string; topology: string | null; instance: string; message: string }
export interface TopologySummary {
  name: string; state: string; paused: boolean; attention: Attention | null; error: string | null; reason: string | null; measures: Measures;
}
export interface Measures {
  lag: number; lag_seconds: number; lag_trend: number; records_per_second: number; state_bytes: number; worker_share: number;
  late: number; misses: number; dead_letters: number; late_per_second: number; misses_per_second: number; dead_letters_per_second: number;
}
export interface MeasureHistory { step_ms: number; points: number; topologies: Record<string, Partial<Record<keyof Measures, number[]>>> }
export interface Member {
  instance: string; process: string; app: string; url: string | null; ready: boolean; leader: boolean; workers: number; started: number;
  generation: number; rebalances_requested: number; reachable: boolean; error: string | null;
  topologies: TopologyStatus[]; rejected: { file: string; error: string; topology: string | null }[]; troubles: string[];
}
export interface TopologyStatus {
  name: string; state: string; revision: string | null; layout: string; lag: number; measures: Measures;
  error: string | null; reason: string | null; tasks: Task[];
  rebuild: Rebuild | null; last_rebuild: RebuildOutcome | null;
}
export interface Rebuild {
  build: number; phase: string; steps: string[]; done: number; seconds_left: number | null; reason: string | null; error: string | null;
}
export interface RebuildOutcome { build: number; rows_written: number; rows_deleted: number; rows_left: number; new_failures: number }
export interface Task {
  id: string; worker: number; role: string; state: string; lag: number; restore_lag: number | null;
  error: string | null; failed_at: string | null; slowest_input: string | null; records_in: number; records_out: number;
  skipped: number; dead_lettered: number; lag_seconds: number; record: InputSample | null;
  steps: Record<string, Step>; emitted: Record<string, number>; lags: Record<string, number>;
}
export interface InputSample {
  topic: string; partition: number; offset: number; time: number; key: string | null; value: string | null;
  headers: [string, string | null][]; is_cut: boolean;
}
export interface Step { clock: number | null; held_by: string | null; waiting: number; late: number; misses: number; memory_bytes: number | null }
export interface Definition {
  name: string; description: string | null; revision: string; file: string | null; instance: string;
  warnings: string[]; dead_letters: string | null; graph: Graph;
}
export interface FileText { instance: string; file: string; text: string | null; etag: string | null; rejected: string | null }
export interface Graph { nodes: GraphNode[]; edges: GraphEdge[]; flows: string[] }
export interface GraphNode {
  id: string; kind: string; name: string | null; detail: string; flow: string | null; line: number;
  state: string | null; repartitions: boolean; writers: string[];
}
export interface GraphEdge { from: string; to: string; side: boolean }
export interface Plan {
  changes_nothing: boolean; rebalances: boolean; refusal: string | null; warnings: string[]; drains: string[];
  cases: string[]; rebuilds: boolean; reads: string[]; publishes: string[]; renames: string | null;
  steps: { id: string; fate: string; reason: string | null }[];
}
export interface ResetPlan {
  inputs: { topic: string; again: number; passed_over: number }[]; outputs: { topic: string; rows: boolean }[]; refusal: string | null; summary: string;
}
export interface Diff {
  inputs: Record<string, { records: number; whole: boolean }>;
  outputs: Record<string, { rows: boolean; added: number; changed: number; dropped: number; same: number; examples: Example[] }>;
  failures: { count: number; new: number; fixed: number; stops: boolean; examples: FailedRecord[] }; notes: string[];
}
export interface Example { change: string; key: string | null; time: number | null; input: string | null; fields: { field: string; old: string | null; new: string | null }[] }
export interface FailedRecord { input: string | null; message: string; key: string | null; value: string | null }
export interface Revision {
  number: number; revision: string; time: number; via: string; has_token: boolean; instance: string;
  offsets: Record<string, (number | null)[]>; text?: string; diff?: string;
}
export interface Redrive { redriven: number; passed_over: number; left: { count: number; cause: string }[] }
export interface Failure { code: string; message: string; line: number | null; column: number | null; conflicts?: FileText[] }
export interface Change {
  outcome: string | null; etag?: string | null; waits_for?: string[]; skipped?: number; error?: Failure;
  instances?: { instance: string; outcome: string | null; error: Failure | null }[];
}
export interface Happening { instance: string; time: number; kind: string; topology: string | null; message: string; by: string | null }
export interface Sample { instance: string; task: string; flow: string; time: number; key: string | null; value: unknown; omitted?: string }
export interface Rows { rows: { key: string; value: unknown }[]; cursor?: string }
export interface Schema {
  $ref?: string; definitions?: Record<string, Schema>; allOf?: Schema[]; anyOf?: Schema[]; description?: string; required?: string[];
  properties?: Record<string, Schema | boolean>; additionalProperties?: Schema | boolean; items?: Schema | boolean;
  enum?: unknown[]; const?: unknown; examples?: unknown[];
}

/** A part of the page. `update` is called whenever the cluster's status has been read. `isAtRisk` tells of a draft that is not stored. */
export interface View { element: HTMLElement; update(cluster: import("./cluster.js").Cluster): void; close?(): void; isAtRisk?(): boolean }
