// Calls the master's HTTP API.

const DEADLINE_MS = 120_000;

export class ApiError extends Error {
  /**
   * @param {Api["Kind"] | "disconnected"} kind
   * @param {string} message
   */
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

/**
 * @template {keyof Paths} P
 * @param {P} path
 * @param {Values} values They fill the path's braces, and the rest are the query.
 * @returns {Promise<Answer<Paths[P]["get"]>>}
 */
export function get(path, values = {}) {
  const { url, rest } = fill(path, values);
  return send(url + queryOf(/** @type {Values} */ (rest)), {});
}

/**
 * @template {keyof Paths} P
 * @param {P} path
 * @param {Record<string, unknown>} values They fill the path's braces, and the rest are the body.
 * @returns {Promise<Answer<Paths[P]["post"]>>}
 */
export function post(path, values = {}) {
  const { url, rest } = fill(path, values);
  const headers = { "Content-Type": "application/json", "X-Saltern-Console": "1" };
  const doubt = rest.dry_run ? "" : " It may or may not have done this.";
  return send(url, { method: "POST", headers, body: JSON.stringify(rest) }, doubt);
}

/**
 * Leaves out what is empty.
 * @param {Values} values
 */
export function queryOf(values) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length > 0 ? `?${query}` : "";
}

/**
 * @param {string} path
 * @param {Record<string, unknown>} values
 */
function fill(path, values) {
  const rest = Object.entries(values).filter(([name]) => !path.includes(`{${name}}`));
  const url = path.replace(/\{(\w+)\}/, (_, name) => encodeURIComponent(String(values[name])));
  return { url, rest: Object.fromEntries(rest) };
}

/**
 * @param {string} url
 * @param {RequestInit} request
 */
async function send(url, request, doubt = "") {
  let response, body;
  try {
    response = await fetch(url, { ...request, signal: AbortSignal.timeout(DEADLINE_MS) });
    body = await response.json();
  } catch {
    throw new ApiError("disconnected", `The master does not answer.${doubt}`);
  }
  if (!response.ok) throw new ApiError(body.kind, body.error);
  return body;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
