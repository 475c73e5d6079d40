// The index, its chunks, and the view that searches them. Its whole state is in the address, so Back works.

const PAGE = 50;
const FACETS = {
  type: "Type", group: "Group", result: "Result", error: "First error", kind: "Kind",
  training: "Training", author: "Written by", iteration: "Iteration", source: "From",
  start: "Start", ending: "Ending", stage: "Stage", env: "Environment",
};
const unpacked = new Map();

function unpack(id) {
  if (!unpacked.has(id)) {
    const letters = atob(byId(id).textContent);
    const bytes = new Uint8Array(letters.length);
    for (let place = 0; place < bytes.length; place++) bytes[place] = letters.charCodeAt(place);
    unpacked.set(id, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return unpacked.get(id);
}

async function openEntry(entry, query) {
  const { texts, bodies, findings } = await unpack(`chunk-${entry.chunk}`);
  const terms = termsOf(query ?? "");
  const wanted = terms.length ? new RegExp(`(${terms.join("|")})`, "i") : null;
  const body = { ...bodies[entry.id], finding: findings[entry.id] };
  return { body, view: { texts, wanted, trained: body.trained } };
}

// Every word must occur somewhere in an item. Quotes keep words together.
function termsOf(query) {
  const words = [...query.matchAll(/"([^"]+)"|(\S+)/g)].map(([, phrase, word]) => phrase ?? word);
  return words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
}

let lastSearch = {};

function search(query) {
  if (lastSearch.query !== query) {
    const own = (lastSearch = { query });
    own.found = scan(query, () => lastSearch !== own);
  }
  return lastSearch.found;
}

async function scan(query, overtaken) {
  const [index, terms] = [await unpack("index"), termsOf(query).map((term) => new RegExp(term, "i"))];
  if (!terms.length) return index;
  const found = new Set();
  const chunks = Map.groupBy(index, (entry) => entry.chunk);
  let done = 0;
  for (const [number, entries] of chunks) {
    const { texts, used } = await unpack(`chunk-${number}`);
    if (overtaken()) return [];
    const hits = terms.map((term) => texts.map((text) => term.test(text)));
    for (const entry of entries) {
      const labels = [entry.id, ...Object.values(entry.facets)].join("\n");
      const holds = (term, place) => used[entry.id].some((text) => hits[place][text]) || term.test(labels);
      if (terms.every(holds)) found.add(entry);
    }
    byId("count").textContent = `Searching: ${percent(++done / chunks.size)}`;
  }
  return index.filter((entry) => found.has(entry));
}

const valueOf = (entry, facet) => (facet === "task" ? entry.task : entry.facets[facet]);

function filtered(entries, filters, but = "") {
  const chosen = [...filters].filter(([facet]) => facet !== but && (Object.hasOwn(FACETS, facet) || facet === "task"));
  return entries.filter((entry) => chosen.every(([facet, value]) => valueOf(entry, facet) === value));
}

function address(place, filters, changes = {}) {
  const changed = new URLSearchParams(filters);
  for (const [name, value] of Object.entries(changes)) value ? changed.set(name, value) : changed.delete(name);
  return changed.size ? `#${place}?${changed}` : `#${place}`;
}

// Each value's count is what choosing it would leave.
function facetList(facet, title, entries, filters) {
  const counts = new Map();
  for (const entry of filtered(entries, filters, facet)) {
    const value = valueOf(entry, facet);
    if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
  }
  const chosen = filters.get(facet);
  if (chosen && !counts.has(chosen)) counts.set(chosen, 0);
  const tellsApart = counts.size > 1 || [...counts.values()][0] < filtered(entries, filters).length;
  if (!chosen && !tellsApart) return null;
  const byName = ["group", "iteration"].includes(facet);
  const values = [...counts].sort(([a, m], [b, n]) => (byName ? a.localeCompare(b, "en", { numeric: true }) : n - m));
  const choice = ([value, count]) => {
    if (facet === "task" && value !== chosen) return null;
    const to = address("find", filters, { [facet]: value !== chosen && value, page: null });
    const element = link(to, "", html("span", "", value), html("b", "", commas(count)));
    Object.assign(element.dataset, { facet, value });
    if (value === chosen) element.setAttribute("aria-current", "true");
    return element;
  };
  return html("div", "facet", html("h3", "", title), html("div", "values", values.map(choice)));
}

function labelsOf({ facets }) {
  const { type, kind, result, training, author, iteration, source, group } = facets;
  const labels = [kind ?? type, result, training, author && `by ${author}`, iteration && `iteration ${iteration}`];
  return [...labels, source, group].filter(Boolean);
}

function listed(entry, filters) {
  const labels = chips(labelsOf(entry).map((each) => chip(each)));
  const lines = [html("b", "task", entry.task), labels, html("code", "", entry.preview)];
  return html("li", "", link(address(`item/${entry.id}`, filters, { page: null }), "", lines));
}

async function showFind(filters, current) {
  const query = filters.get("q") ?? "";
  if (byId("query").value !== query) byId("query").value = query;
  const entries = await search(query);
  if (!current()) return;
  const found = filtered(entries, filters);
  const pages = Math.max(1, Math.ceil(found.length / PAGE));
  const page = Math.min(pages, Math.max(1, parseInt(filters.get("page")) || 1));
  const { facet, value } = document.activeElement.dataset;
  const titles = Object.entries(filters.has("task") ? { task: "Task", ...FACETS } : FACETS);
  fill(byId("facets"), titles.map(([name, title]) => facetList(name, title, entries, filters)));
  const again = [...byId("facets").querySelectorAll("a")].find((a) => a.dataset.facet === facet && a.dataset.value === value);
  again?.focus({ preventScroll: true });
  fill(byId("found"), found.slice(PAGE * (page - 1), PAGE * page).map((entry) => listed(entry, filters)));
  byId("count").textContent = `${commas(found.length)} of ${commas((await unpack("index")).length)} match`;
  const turn = (by, text) => link(address("find", filters, { page: page + by }), "button", text);
  fill(byId("pages"), [page > 1 && turn(-1, "← Previous"), pages > 1 && `Page ${page} of ${commas(pages)}`, page < pages && turn(1, "Next →")]);
}
