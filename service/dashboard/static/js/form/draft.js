// What the form holds, kept in this tab until it is submitted, and then on the way Back.

const PREFIX = "fewbits-draft ";

/** Each address of the form has its own draft, in each project. */
export function draftStore(project) {
  const key = `${PREFIX}${location.pathname} ${project} ${location.hash}`;
  const sent = history.state?.key === key && history.state.draft;
  return {
    load: () => sent || JSON.parse(sessionStorage.getItem(key)),
    save(draft) {
      if (history.state) history.replaceState(null, "");
      sessionStorage.setItem(key, JSON.stringify(draft));
    },
    /** With a draft, it stays only in this entry of the browser's history. */
    close(draft) {
      history.replaceState(draft && { key, draft }, "");
      sessionStorage.removeItem(key);
    },
  };
}

export function forgetDrafts() {
  const keys = Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX));
  for (const key of keys) sessionStorage.removeItem(key);
}
