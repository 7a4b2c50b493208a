// The dashboard's entry: the frame around the pages, and which page an address shows.
import { RETRY_MS, actFor, call } from "./app/api.js";
import { attempt, emptyState, loading } from "./app/states.js";
import { themeButton } from "./app/theme.js";
import { beginVisit, mayLeave } from "./app/visit.js";
import { forgetDrafts } from "./form/draft.js";
import { fill, h } from "./lib/dom.js";
import { comparePage } from "./pages/compare.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newJobPage } from "./pages/new-job.js";
import { otherProjectPage, signInPage } from "./pages/sign-in.js";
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
let session;
// The project that this tab showed when the service refused it, until the user has been told.
let lostProject;

/** Opens the page at the address. The old one stays in view until the new one is ready. */
async function reload() {
  const signal = beginVisit();
  const [path, search] = location.hash.slice(1).split("?");
  const [section = "jobs", id] = path.split("/").filter(Boolean);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  const route = { id, query: new URLSearchParams(search), signal, reload };
  const content = await open(section, route).catch((error) => failure(error, signal));
  if (signal.aborted) return;
  fill(main, content);
  document.title = `${main.querySelector("h1").textContent} · fewbits`;
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

function show() {
  fill(main, loading());
  reload();
}

async function open(section, route) {
  session ??= await call("GET", "session");
  const switched = lostProject && session.signed_in && session.project !== lostProject;
  const inside = session.signed_in && !switched;
  actFor(inside && session.project);
  fill(account, inside && session.keys_required && accountTools());
  document.querySelector("nav").hidden = !inside;
  if (switched) return otherProjectPage(lostProject, session, restart);
  if (!inside) return signInPage(restart, lostProject);
  if (PAGES.has(section)) return PAGES.get(section)({ ...route, session });
  throw Object.assign(new Error("There is no page at this address."), { code: "not_found" });
}

function accountTools() {
  const signOut = attempt(async () => {
    if (!mayLeave()) return;
    restart(await call("DELETE", "session"));
    forgetDrafts();
  });
  return [
    h("bdi.hint.project", session.project),
    h("button.small", { onclick: signOut }, "Sign out"),
  ];
}

function restart(newSession, lost) {
  [session, lostProject] = [newSession, lost];
  actFor();
  show();
}

function failure({ code, message, passing }, signal) {
  if (passing) setTimeout(() => signal.aborted || reload(), RETRY_MS);
  const [title, action] =
    code === "not_found"
      ? ["Not found", h("a.button", { href: "#/jobs" }, "See all jobs")]
      : ["This page did not load", h("button", { onclick: show }, "Try again")];
  const text = [message, passing && " This page keeps trying."];
  return h("div.card", emptyState("warn", h("h1", title), text, action));
}

/** The first click of a double click may put another row's button under the second. */
let clicked;
function ignoreStrayClick(event) {
  const control = event.target.closest("a, button");
  if (event.detail < 2) clicked = control;
  else if (control && control !== clicked) {
    event.preventDefault();
    event.stopPropagation();
  }
}

fill(document.getElementById("tools"), account, themeButton());
addEventListener("click", ignoreStrayClick, { capture: true });
addEventListener("hashchange", ({ oldURL }) =>
  mayLeave() ? show() : history.pushState(null, "", oldURL),
);
addEventListener("session-lost", () => session?.signed_in && restart(undefined, session.project));
// A file that misses a drop zone would otherwise open in place of the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (e) => e.dataTransfer.types.includes("Files") && e.preventDefault());
}
show();
