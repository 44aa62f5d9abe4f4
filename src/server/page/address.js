// What the address says after its `#`. Filters and choices are kept there, so that Back, a reload and a link keep them.

/** @type {(name: string, ...rest: string[]) => string} */
export const linkTo = (name, ...rest) => `#/t/${[name, ...rest.filter(Boolean)].map(encodeURIComponent).join("/")}`;

/** @type {() => { segments: string[], query: URLSearchParams }} */
export function address() {
  const [path = "", ...query] = location.hash.split("?");
  return { segments: path.split("/").slice(1).map(decode), query: new URLSearchParams(query.join("?")) };
}

/** @type {(segment: string) => string} */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

/**
 * Changes the address with no new entry for Back. `lastAt(place)` then leads to it.
 * @type {(place: string, path: string, query?: Record<string, string>) => void}
 */
export function rewrite(place, path, query = {}) {
  const given = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  const hash = given ? `${path}?${given}` : path;
  chosen.set(place, hash);
  if (hash !== location.hash) history.replaceState(null, "", hash);
}

/** @type {Map<string, string>} */
const chosen = new Map();

/** @type {(place: string) => string} The address of a view, with what was last chosen in it. */
export const lastAt = (place) => chosen.get(place) ?? place;
