// The public REST API. Addresses are relative, so the service may sit below a path prefix.

export const url = (path) => new URL(`v1/${path}`, document.baseURI).href;
export const isActive = ({ status }) => status === "queued" || status === "running";

const UNREACHABLE = "The service does not answer. Check that it is running, and try again.";

/** An Error with the `code` and the `field` of the problem document, if there is one. */
function refusal(status, body) {
  if (status === 401) dispatchEvent(new Event("key-refused"));
  const message = body?.detail ?? (status ? `The service answered HTTP ${status}.` : UNREACHABLE);
  return Object.assign(new Error(message), { code: body?.code, field: body?.field });
}

export function search(params) {
  const text = new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
  return text && `?${text}`;
}

export async function call(method, path, { body, signal } = {}) {
  const headers = body && { "Content-Type": "application/json" };
  const response = await fetch(url(path), {
    method,
    headers,
    signal,
    body: JSON.stringify(body),
  }).catch(() => Promise.reject(refusal(0)));
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  const isJson = response.headers.get("Content-Type")?.includes("json");
  return isJson && response.status !== 204 ? response.json() : response.text();
}

export const get = (path, signal, params = {}) => call("GET", path + search(params), { signal });

/** The newest items of a list: as many as one call gives. */
export const newest = (path, signal, params) => get(path, signal, { limit: 200, ...params });

/** With XMLHttpRequest, since `fetch` tells nothing of an upload's progress. */
export function upload(collection, file, signal, onProgress) {
  const [request, form] = [new XMLHttpRequest(), new FormData()];
  form.append("file", file);
  request.open("POST", url(collection));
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

/** Calls `onChange` with each state of a job until it ends, and `onLost` if the stream does. */
export function follow(id, signal, onChange, onLost) {
  const events = new EventSource(url(`jobs/${id}/events`));
  signal.addEventListener("abort", () => events.close());
  events.onmessage = ({ data }) => {
    const job = JSON.parse(data);
    if (!isActive(job)) events.close();
    onChange(job);
  };
  events.onerror = () => onLost(events.readyState === EventSource.CLOSED);
}
