// The dashboard's entry: the frame around the pages, and which page an address shows.
import { call } from "./app/api.js";
import { attempt, emptyState, loading } from "./app/states.js";
import { themeButton } from "./app/theme.js";
import { fill, h } from "./lib/dom.js";
import { comparePage } from "./pages/compare.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newJobPage } from "./pages/new-job.js";
import { signInPage } from "./pages/sign-in.js";
import { uploadsPage } from "./pages/uploads.js";

// A page takes `{ id, query, signal, reload, session }` and gives its content. The signal ends its work.
const PAGES = new Map([
  ["jobs", (route) => (route.id ? jobPage(route) : jobsPage(route))],
  ["new", newJobPage],
  ["compare", comparePage],
  ["uploads", uploadsPage],
]);

const main = document.querySelector("main");
const account = h("div.row");
let visit = new AbortController();
let session;

async function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, search] = location.hash.slice(1).split("?");
  const [section = "jobs", id] = path.split("/").filter(Boolean);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  fill(main, loading());
  const query = new URLSearchParams(search);
  const content = await open(section, { id, query, signal, reload: show }).catch(failure);
  if (signal.aborted) return;
  fill(main, content);
  document.title = `${main.querySelector("h1").textContent} · fewbits`;
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

async function open(section, route) {
  session ??= await call("GET", "session");
  const signOut = attempt(async () => restart(await call("DELETE", "session")));
  fill(
    account,
    session.keys_required &&
      session.signed_in && [
        h("bdi.hint.name", session.project),
        h("button.small", { onclick: signOut }, "Sign out"),
      ],
  );
  document.querySelector("nav").hidden = !session.signed_in;
  if (!session.signed_in) return signInPage(restart);
  if (PAGES.has(section)) return PAGES.get(section)({ ...route, session });
  throw Object.assign(new Error("There is no page at this address."), { code: "not_found" });
}

function restart(newSession) {
  session = newSession;
  show();
}

function failure({ code, message }) {
  const [title, action] =
    code === "not_found"
      ? ["Not found", h("a.button", { href: "#/jobs" }, "See all jobs")]
      : ["This page did not load", h("button", { onclick: show }, "Try again")];
  return h("div.card", emptyState("warn", h("h1", title), message, action));
}

fill(document.getElementById("tools"), account, themeButton());
addEventListener("hashchange", show);
addEventListener("key-refused", () => session?.signed_in && restart({ signed_in: false }));
// A file that misses a drop zone would otherwise open in place of the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (e) => e.dataTransfer.types.includes("Files") && e.preventDefault());
}
show();
