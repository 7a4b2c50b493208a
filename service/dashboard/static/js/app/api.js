// The public REST API. Addresses are relative, so the service may sit below a path prefix.
import { sleep } from "./visit.js";

export const url = (path) => new URL(`v1/${path}`, document.baseURI).href;
export const isActive = ({ status }) => status === "queued" || status === "running";
export const RETRY_MS = 2000;

const LARGEST_PAGE = 200;
// No answer, too many requests, or a proxy whose service is away.
const PASSING = [0, 429, 502, 503, 504];
// The API words these for programs.
const WORDINGS = {
  bad_key: "This key is not known, or it was revoked.",
  not_found: "It is not in this project. It may have been deleted.",
  in_use: "A queued or running job needs this file. Wait for the job to end, or cancel it.",
};

let projectHeader = {};

/** Tabs share one cookie, so each call names the project on screen, and no other is served. */
export function actFor(project) {
  projectHeader = project ? { "Fewbits-Project": encodeURIComponent(project) } : {};
}

function unexplained(status) {
  if (status === 413) return "A proxy before the service takes no file this large.";
  if (PASSING.includes(status)) return "The service does not answer. Check that it is running.";
  return `The service answered with error ${status}.`;
}

/** An Error with the problem's `code` and `field`. If it is `passing`, a later try may work. */
function refusal(status, body) {
  const code = body?.code;
  if (code === "bad_key" || code === "wrong_project") dispatchEvent(new Event("session-lost"));
  const message = WORDINGS[code] ?? body?.detail ?? unexplained(status);
  const passing = PASSING.includes(status);
  return Object.assign(new Error(message), { code, field: body?.field, passing });
}

export function search(params) {
  const text = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export async function call(method, path, { body, signal } = {}) {
  const headers = { ...projectHeader, ...(body && { "Content-Type": "application/json" }) };
  const cutOff = () => Promise.reject(refusal(0));
  const request = { method, headers, signal, body: JSON.stringify(body) };
  const response = await fetch(url(path), request).catch(cutOff);
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  const isJson = response.headers.get("Content-Type")?.includes("json");
  return (isJson && response.status !== 204 ? response.json() : response.text()).catch(cutOff);
}

export const get = (path, signal, params = {}) => call("GET", path + search(params), { signal });

/** As `get`, but it waits out an outage. */
export async function getPatiently(path, signal, params) {
  for (; ; await sleep(RETRY_MS)) {
    try {
      return await get(path, signal, params);
    } catch (error) {
      if (!error.passing || signal.aborted) throw error;
    }
  }
}

/** The newest items of a list: as many as one call gives. */
export const newest = (path, signal, params) =>
  get(path, signal, { limit: LARGEST_PAGE, ...params });

export async function everything(path, signal, params) {
  const all = [];
  let cursor;
  do {
    const page = await newest(path, signal, { ...params, cursor });
    all.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return all;
}

/** With XMLHttpRequest, since `fetch` tells nothing of an upload's progress. */
export async function upload(collection, file, signal, onProgress) {
  // A browser may miss a refusal that comes while it is still sending, so a small call goes first.
  await get("limits", signal);
  const [request, form] = [new XMLHttpRequest(), new FormData()];
  form.append("file", file);
  request.open("POST", url(collection));
  for (const header of Object.entries(projectHeader)) request.setRequestHeader(...header);
  request.responseType = "json";
  request.upload.onprogress = ({ loaded, total }) => onProgress(total ? loaded / total : 0);
  signal.addEventListener("abort", () => request.abort());
  return new Promise((resolve, reject) => {
    request.onloadend = () =>
      request.status === 201
        ? resolve(request.response)
        : reject(refusal(request.status, request.response));
    request.send(form);
  });
}

/**
 * Calls `onChange` with each state of an active job, and `onLost` when its stream breaks.
 * Resolves when the job has ended or can no longer be read.
 */
export async function follow(id, signal, onChange, onLost) {
  while (!signal.aborted && !(await streamToEnd(id, signal, onChange))) {
    onLost();
    await sleep(RETRY_MS);
    // A stream cannot tell why it broke. A plain call can.
    const job = await getPatiently(`jobs/${id}`, signal).catch(() => null);
    if (!job || !isActive(job)) return;
    onChange(job);
  }
}

function streamToEnd(id, signal, onChange) {
  const events = new EventSource(url(`jobs/${id}/events`));
  return new Promise((resolve) => {
    signal.addEventListener("abort", () => resolve(true));
    events.onerror = () => resolve(false);
    events.onmessage = ({ data }) => {
      const job = JSON.parse(data);
      if (isActive(job)) onChange(job);
      else resolve(true);
    };
  }).finally(() => events.close());
}
