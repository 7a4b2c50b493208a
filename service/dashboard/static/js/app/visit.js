// A visit is one stay on one page. Its dialogs, toasts and timers end with it.

let visit = new AbortController();
let loss = () => undefined;

export const visitSignal = () => visit.signal;

export function beginVisit() {
  visit.abort();
  visit = new AbortController();
  loss = () => undefined;
  return visit.signal;
}

/** `describe()` says what leaving the page would now lose, if anything. */
export const warnOnLeaving = (describe) => (loss = describe);
export const mayLeave = () => !loss() || confirm(`${loss()} Leave anyway?`);
addEventListener("beforeunload", (event) => loss() && event.preventDefault());

/** Keeps the address in step with the page, without opening it anew. */
export const remember = (hash) => history.replaceState(null, "", hash);

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Runs `task` until the visit ends, but not in a hidden tab. It resolves to the next delay.
 * Gives `pollIn(ms)`, which starts it or brings its next run forward.
 */
export function poller(signal, task) {
  let timer;
  function pollIn(delay) {
    clearTimeout(timer);
    timer = setTimeout(async () => {
      if (signal.aborted || document.hidden) return;
      const mine = timer;
      const next = await task();
      if (timer === mine) pollIn(next);
    }, delay);
  }
  document.addEventListener("visibilitychange", () => pollIn(0), { signal });
  return pollIn;
}
