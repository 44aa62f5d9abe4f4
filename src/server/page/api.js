// Requests to the instance that served the page. Paths are relative, so a proxy may serve it under a prefix.

/** @import { Failure } from "./types.js" */
/** @typedef {Record<string, string | number | boolean | undefined>} Query */

const RETRY_MS = 1000;
/** How long a request waits, unless it has a signal of its own. */
const PATIENCE_MS = 10_000;
/** A stream has a comment every 5 s. One that is silent for this long has broken without a word. */
const SILENCE_MS = 15_000;

export class ApiError extends Error {
  /** @param {Failure} failure */
  constructor(failure) {
    super(failure.message);
    this.failure = failure;
  }
}

/** @type {(error: unknown) => boolean} */
export const isUnanswered = (error) => !(error instanceof ApiError);

/** @type {(error: unknown) => Failure} */
export const failureOf = (error) => (error instanceof ApiError ? error.failure : { code: "", message: "The instance does not answer.", line: null, column: null });

/** @type {(error: unknown) => string} */
export const explain = (error) => failureOf(error).message;

/** @type {(error: unknown, code: string) => boolean} */
export const hasCode = (error, code) => failureOf(error).code === code;

/** @type {(millis: number) => Promise<void>} */
const sleep = (millis) => new Promise((resolve) => setTimeout(resolve, millis));

/** @type {(name: string, ...rest: string[]) => string} */
export const topologyPath = (name, ...rest) => `v1/topologies/${[name, ...rest].map(encodeURIComponent).join("/")}`;

/** @type {(path: string, query: Query, init: RequestInit) => Promise<Response>} */
function send(path, query, init) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  const token = sessionStorage.getItem("token");
  const headers = new Headers(init.headers);
  if (token) headers.set("authorization", `Bearer ${token}`);
  return fetch(`${path}?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`, { ...init, headers });
}

/** @type {(text: string) => any} Keeps the digits of numbers that a double cannot hold, where the browser can. */
export function parseExactly(text) {
  const raw = Reflect.get(JSON, "rawJSON");
  /** @type {(key: string, value: unknown, context?: { source?: string }) => unknown} */
  const revive = (_, value, context) =>
    typeof value === "number" && raw && context?.source && context.source !== String(value) ? raw(context.source) : value;
  return JSON.parse(text, revive);
}

/**
 * @template T
 * @param {string} path
 * @param {Query} query
 * @param {RequestInit} init
 * @param {(text: string) => any} parse
 * @returns {Promise<T>}
 */
export async function call(path, query = {}, init = {}, parse = JSON.parse) {
  const response = await send(path, query, { ...init, signal: init.signal ?? AbortSignal.timeout(PATIENCE_MS) });
  const answer = parse(await response.text());
  // A change that failed on some instances still tells of each, and one that failed after the save tells of that.
  if (response.ok || answer.instances || answer.etag) return answer;
  // A proxy's own answer has no such field.
  throw answer.error?.code ? new ApiError(answer.error) : new Error(response.statusText);
}

/**
 * Hands each event of a stream to `take`, and opens the stream again whenever it breaks, until `signal` aborts.
 * `EventSource` cannot send the token. A browser has six connections for all its tabs, so a hidden one gives its own up.
 * @param {string} path
 * @param {Query} query
 * @param {AbortSignal} signal
 * @param {(event: any) => void} take
 * @param {(trouble: string) => void} tell gets nothing once the stream is open
 */
export async function follow(path, query, signal, take, tell = () => {}) {
  while (!signal.aborted) {
    const seen = new AbortController();
    const ended = AbortSignal.any([signal, seen.signal]);
    document.addEventListener("visibilitychange", () => seen.abort(), { signal: ended });
    if (document.hidden) {
      await new Promise((resolve) => ended.addEventListener("abort", resolve));
      continue;
    }
    let watchdog = 0;
    const expectMore = () => {
      clearTimeout(watchdog);
      watchdog = window.setTimeout(() => {
        if (!ended.aborted) tell(explain(undefined));
        seen.abort();
      }, SILENCE_MS);
    };
    try {
      expectMore();
      const response = await send(path, query, { signal: ended });
      if (!response.ok || !response.body) throw new ApiError((await response.json()).error);
      tell("");
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let unread = "", chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
        expectMore();
        const lines = (unread + chunk.value).split("\n");
        unread = lines.pop() ?? "";
        lines.filter((line) => line.startsWith("data:")).forEach((line) => take(parseExactly(line.slice(5))));
      }
    } catch (error) {
      if (!ended.aborted) tell(explain(error));
    }
    clearTimeout(watchdog);
    seen.abort();
    await sleep(RETRY_MS);
  }
}
