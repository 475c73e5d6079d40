// Which view the address names, the keys that work everywhere, and the theme.

const VIEWS = ["overview", "find", "item"];
const TYPING_PAUSE = 150;
const scrolls = new Map(); // by the number of an entry in the browser's history
let visits = 0;
let shown = {};

// Browsers refuse more than some dozens of these a second, as under a held arrow key.
let rewriting;
function rewriteAddress(to) {
  clearTimeout(rewriting);
  rewriting = setTimeout(() => hasLeft() || history.replaceState(history.state, "", to), 100);
}

// A link or Back changes the address some time before `hashchange` comes. A timer must not write over it then.
function hasLeft() {
  return history.state !== shown.entry;
}

async function route() {
  clearTimeout(rewriting);
  const [, place, id, query] = location.hash.match(/^#?([^/?]*)\/?([^?]*)\??(.*)/s);
  const [parameters, visit, before] = [new URLSearchParams(query), ++visits, shown];
  const view = VIEWS.includes(place) ? place : "overview";
  const current = () => visit === visits;
  if (!history.state) history.replaceState(Math.random(), "");
  shown = { view, entry: history.state };
  if (before.entry !== shown.entry) scrolls.set(before.entry, scrollY);
  document.body.setAttribute("aria-busy", true);
  try {
    if (view === "item") fill(byId("item"), []);
    for (const each of VIEWS) byId(each).hidden = each !== view;
    if (view === "find") await showFind(parameters, current);
    if (view === "item") await showItem(id, parameters, current);
    byId("problem").hidden = true;
  } catch (error) {
    fill(byId("problem"), [`This cannot be shown (${error}). Is the browser older than mid-2024?`]).hidden = false;
  }
  if (!current()) return;
  if (before.entry !== shown.entry) settle(view === "overview" && place ? byId(place) : null, before.view !== view || view === "item");
  document.body.dataset.entry = shown.entry;
  document.body.setAttribute("aria-busy", false);
}

// Put a new view where its reader left it, or else at `section` or at the top.
function settle(section, takesFocus) {
  if (takesFocus || document.activeElement === document.body) {
    const target = (shown.view === "item" && byId("tree")) || section || byId(shown.view);
    if (target.id !== "tree") target.tabIndex = -1;
    target.focus({ preventScroll: true });
  }
  if (scrolls.has(shown.entry)) scrollTo(0, scrolls.get(shown.entry));
  else if (section) section.scrollIntoView();
  else scrollTo(0, 0);
}

let typing;
function onTyping() {
  clearTimeout(typing);
  document.body.setAttribute("aria-busy", true);
  typing = setTimeout(() => {
    if (shown.view !== "find" || hasLeft()) return;
    const filters = new URLSearchParams(location.hash.split("?")[1]);
    history.replaceState(history.state, "", address("find", filters, { q: byId("query").value, page: null }));
    route();
  }, TYPING_PAUSE);
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input[type=search], select")) return;
  if (event.key === "/") {
    event.preventDefault();
    if (shown.view !== "find") {
      history.pushState(null, "", "#find");
      route().then(() => byId("query").focus());
    }
    byId("query").focus();
  }
  if (shown.view === "item") [...document.querySelectorAll("[data-key]")].find((a) => a.dataset.key === event.key)?.click();
}

function startTheme() {
  const [toggle, system, root] = [byId("theme"), matchMedia("(prefers-color-scheme: dark)"), document.documentElement];
  const dark = () => (root.className ? root.className === "dark" : system.matches);
  const show = () => toggle.setAttribute("aria-pressed", dark());
  toggle.addEventListener("click", () => {
    root.className = dark() ? "light" : "dark";
    show();
  });
  system.addEventListener("change", show);
  show();
}

history.scrollRestoration = "manual";
for (const group of document.querySelectorAll(".group")) lazily(group, () => groupFindings(group.dataset.name));
byId("query").addEventListener("input", onTyping);
addEventListener("keydown", onKey);
addEventListener("hashchange", route);
startTheme();
route();
