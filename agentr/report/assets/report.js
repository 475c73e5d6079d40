// The theme switch and the tree explorer. Text from a run only ever becomes a text node.
"use strict";

const byId = (id) => document.getElementById(id);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}
const html = (tag, classes, ...children) => build(document.createElement(tag), { class: classes }, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function startTheme() {
  const [button, system, root] = [byId("theme"), matchMedia("(prefers-color-scheme: dark)"), document.documentElement];
  const dark = () => (root.className ? root.className === "dark" : system.matches);
  const show = () => button.setAttribute("aria-pressed", dark());
  button.addEventListener("click", () => {
    root.className = dark() ? "light" : "dark";
    show();
  });
  system.addEventListener("change", show);
  show();
}

// Trees

async function unpack(index) {
  const bytes = Uint8Array.from(atob(byId(`tree-${index}`).textContent), (letter) => letter.charCodeAt(0));
  const tree = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  tree.nodes.forEach((node, id) => {
    const parent = tree.nodes[node.parent];
    Object.assign(node, { id, parent, children: [], depth: parent ? parent.depth + 1 : 0 });
    parent?.children.push(node);
  });
  return tree;
}

// Each leaf has a lane, and a node lies in its first child's. Without recursion, since a tree may be very deep.
function assignLanes(root, shown) {
  let lanes = 0;
  for (const waiting = [root]; waiting.length; ) {
    const node = waiting.pop();
    node.lane = lanes;
    const children = node.children.filter((child) => shown.has(child));
    if (!children.length) lanes += 1;
    for (const child of children.reverse()) waiting.push(child);
  }
  return lanes;
}

function pathTo(node) {
  const path = [];
  for (let step = node; step?.parent; step = step.parent) path.push(step);
  return path.reverse();
}

// The parts of a tree that a row was made from, each a run of steps.
function routesOf(tree, row) {
  if (!row?.fits) return {};
  const good = pathTo(tree.nodes[row.good_node]); // none where a guide played on
  if (row.kind !== "revision") return { good };
  const bad = pathTo(tree.nodes[row.bad_node]);
  return {
    shared: bad.slice(0, row.fork),
    unused: bad.slice(row.cut),
    bad: bad.slice(row.fork, row.cut),
    good: row.replay === "repaired" ? [] : good.slice(row.fork),
  };
}

// Drawing

const ROOMY = { width: 140, height: 34, root: 46, gap: 22, lane: 42, letters: 19 };
const COMPACT = { width: 14, height: 14, root: 14, gap: 14, lane: 22, letters: 0 };
const MARGIN = 16;
const MOST_ROOMY_NODES = 120;
const SIGNS = { refused: "×", reflection: "↺" };
const round = (value) => String(Number(value.toFixed(2)));

function box(node, size) {
  const x = MARGIN + (node.depth ? size.root + size.gap + (node.depth - 1) * (size.width + size.gap) : 0);
  return { x, y: MARGIN + node.lane * size.lane, width: node.depth ? size.width : size.root, height: size.height };
}

function edge(node, size) {
  const [from, to] = [box(node.parent, size), box(node, size)];
  const [top, bottom, bend] = [from.y + size.height / 2, to.y + size.height / 2, to.x - size.gap / 2];
  const turn = top === bottom ? "" : `H${bend - 5}q5 0 5 5V${bottom - 5}q0 5 5 5`;
  return `M${from.x + from.width} ${top}${turn}H${to.x}`;
}

function nameOf(tree, node) {
  if (!node.parent) return "start";
  return node.action === undefined ? "(no action)" : tree.texts[node.action];
}

function twoLines(text, letters) {
  const flat = text.slice(0, 4 * letters).replace(/\s+/g, " ");
  if (flat.length <= letters) return [flat];
  const space = flat.lastIndexOf(" ", letters);
  const end = space > letters / 3 ? space : letters;
  const rest = flat.slice(end).trim();
  return [flat.slice(0, end), rest.length > letters ? `${rest.slice(0, letters - 1)}…` : rest];
}

function drawNode(tree, node, size) {
  const { x, y, width, height } = box(node, size);
  const name = nameOf(tree, node);
  const signs = [SIGNS[node.kind], node.verdict?.[0] === "bad" && "!"].filter(Boolean);
  const lines = size.letters ? twoLines([...signs, name].join(" "), size.letters) : signs.slice(0, 1);
  const middle = y + height / 2 + 4;
  const texts = lines.map((line, index) =>
    svg("text", { x: x + (size.letters ? 7 : 3.7), y: middle + 13 * (index - (lines.length - 1) / 2) }, line),
  );
  const shade = node.visits ? `v${Math.ceil(5 * Math.min(1, Math.max(0, node.value)))}` : "";
  return svg(
    "g",
    { id: `node-${node.id}`, class: `node ${shade}`, role: "treeitem", "aria-level": node.depth + 1 },
    svg("title", {}, `${name.slice(0, 200)}; ${node.visits ? `value ${round(node.value)}` : "never visited"}`),
    svg("rect", { x, y, width, height, rx: size.letters ? 7 : 4 }),
    ...texts,
    node.outcome !== undefined && svg("text", { class: "outcome", x: x + width + 7, y: middle }, round(node.outcome)),
  );
}

function drawCut(node, size) {
  const { x, y, width } = box(node, size);
  const [left, top] = size.letters ? [x + width - 32, y - 7] : [x - 6, y - 12];
  const tag = svg("rect", { x: left, y: top, width: 26, height: 12, rx: 3 });
  return svg("g", { class: "cut" }, tag, svg("text", { x: left + 13, y: top + 9 }, "CUT"));
}

// Text

const chip = (text, tone = "") => html("span", `chip ${tone}`, text);
const chips = (...all) => html("div", "chips", ...all);

function message(role, speaker, parts, state = "") {
  const block = ([kind, text]) => html("pre", kind, state === "trained" ? html("mark", "", text) : text);
  const margin = html("span", "", speaker, state && html("b", "", state));
  return html("div", `message ${role} ${state}`, margin, html("div", "", ...parts.map(block)));
}

// A stored message's reasoning, text and calls, each with its class. A call needs no text beside it.
function partsOf({ texts }, { reasoning, content, calls = [] }) {
  return [
    ...(reasoning === undefined ? [] : [["reasoning", texts[reasoning]]]),
    ...(texts[content] || !calls.length ? [["", texts[content]]] : []),
    ...calls.map((call) => ["call", texts[call]]),
  ];
}

const openingOf = (tree) => tree.opening.map((each) => message(each.role, each.role, partsOf(tree, each)));
const turnOf = (tree, node) => [
  message("assistant", `step ${node.depth}`, partsOf(tree, node.reply)),
  ...node.results.map((result) => message("user", "result", [["", tree.texts[result]]])),
];

const KINDS = { refused: "refused", setback: "value fell below a sibling's", stray: "on no best path", reflection: "reflection" };
const USES = { useless: "bad", useful: "good" };
const ENDINGS = { done: "the episode ended", turns: "out of turns", context: "out of context" };

function describeNode(tree, node) {
  const [label, reason] = node.verdict ?? [];
  const facts = chips(
    chip(node.visits ? `value ${round(node.value)}` : "never visited"),
    node.visits && chip(`visits: ${node.visits}`),
    node.kind in KINDS && chip(KINDS[node.kind], node.kind === "reflection" ? "" : "bad"),
    node.solver in USES && chip(`solver: ${node.solver}`, USES[node.solver]),
    node.reward && chip(`reward ${round(node.reward)}`),
    node.ending && chip(ENDINGS[node.ending]),
    node.outcome !== undefined && chip(`outcome ${round(node.outcome)}`),
    node.parent && chip(label ? `verdict: ${label}` : "no verdict", ["bad", "good"].includes(label) ? label : ""),
  );
  if (!node.parent) return [html("h3", "", "The start"), facts, ...openingOf(tree)];
  const heading = html("h3", "", `Step ${node.depth} `, html("small", "", `node ${node.id}`));
  return [heading, facts, ...turnOf(tree, node), ...(reason ? [message("user", "judge", [["", reason]])] : [])];
}

// The heading that comes before a revision's step, and its colour.
function partAt(row, step) {
  if (row.kind !== "revision") return null;
  if (step === row.cut + 2) return [row.replay === "repaired" ? "Recovery, from a new search" : "Good branch", "good"];
  if (step === row.cut + 1) return ["Cut, then the reflection", "good"];
  if (step === row.fork + 1) return ["Bad path", "bad"];
  return step === 1 ? ["Shared steps", "shared"] : null;
}

function describeRow(tree, row) {
  const revision = row.kind === "revision";
  const title = { revision: "Revision", good: "Good path", verdict: "Verdict row" }[row.kind];
  const parts = [
    html("h3", "", `${title} `, html("small", "", row.id)),
    chips(
      revision && chip(row.cut_found ? `cut found by the ${row.judge} judge` : "a fallback cut"),
      revision && chip(`replay: ${row.replay}`),
      row.bad_reward !== null && chip(`bad path ${round(row.bad_reward)}`, "bad"),
      row.good_reward !== null && chip(`good path ${round(row.good_reward)}`, "good"),
      !row.fits && row.kind !== "verdict" && chip("this row does not fit the stored tree", "bad"),
    ),
  ];
  let step = 0;
  for (const each of row.messages) {
    const { role, loss } = each;
    const own = role === "assistant";
    const part = own && partAt(row, ++step);
    if (part) parts.push(html("div", `divider ${part[1]}`, part[0]));
    const state = loss ? "trained" : own && revision && step === row.cut ? "blamed" : "";
    parts.push(message(role, own ? `step ${step}` : step ? "result" : role, partsOf(tree, each), state));
  }
  return parts;
}

function describePath(tree, node) {
  const turns = pathTo(node).flatMap((step) => turnOf(tree, step));
  return [html("h3", "", "The path to this node"), ...openingOf(tree), ...turns];
}

function rowOption(tree, row, index) {
  const blamed = routesOf(tree, row).bad?.at(-1);
  const detail = row.kind === "revision" ? `cut at step ${row.cut}: ${blamed ? nameOf(tree, blamed) : "?"}` : row.id;
  return new Option(`${index + 1}. ${row.kind}, ${detail}`.slice(0, 120), index);
}

// Not `replaceChildren(...parts)`: a call takes only so many arguments.
function fill(element, parts) {
  element.replaceChildren();
  for (const part of parts) element.append(part);
  return element;
}

class Explorer {
  constructor() {
    this.options = [...byId("trees").options];
    byId("trees").addEventListener("change", () => this.open());
    byId("filter").addEventListener("input", () => this.filter());
    byId("rows").addEventListener("change", () => this.chooseRow());
    byId("previous").addEventListener("click", () => this.shift("rows", -1));
    byId("next").addEventListener("click", () => this.shift("rows", 1));
    byId("compact").addEventListener("change", () => {
      this.compactChosen = true;
      this.redraw();
    });
    byId("alone").addEventListener("change", () => this.redraw());
    byId("tree").addEventListener("keydown", (event) => this.press(event));
    byId("tree").addEventListener("click", ({ target }) => {
      const drawn = target.closest(".node");
      if (drawn) this.chooseNode(this.tree.nodes[drawn.id.slice("node-".length)]);
    });
    this.open();
  }

  async open() {
    const wanted = byId("trees").value;
    try {
      const tree = await unpack(wanted);
      if (wanted !== byId("trees").value) return; // another was chosen meanwhile
      this.tree = tree;
      this.node = tree.nodes[0];
      this.drawn = null;
      const none = new Option(tree.rows.length ? "None: follow the chosen node" : "This tree gave no rows", "");
      fill(byId("rows"), [...tree.rows.map((row, index) => rowOption(tree, row, index)), none]).selectedIndex = 0;
      this.chooseRow();
      byId("problem").hidden = true;
      byId("explorer").dataset.tree = wanted;
    } catch (error) {
      byId("problem").textContent = `This tree cannot be shown (${error}). Is the browser older than 2024?`;
      byId("problem").hidden = false;
    }
  }

  filter() {
    const [select, wanted] = [byId("trees"), byId("filter").value.trim().toLowerCase()];
    const before = select.value;
    const found = this.options.filter((option) => option.text.toLowerCase().includes(wanted));
    fill(select, found.length ? found : [new Option("No tree matches", before)]).value = before;
    if (select.selectedIndex < 0) {
      select.selectedIndex = 0;
      this.open();
    }
  }

  shift(id, by) {
    const select = byId(id);
    if (!select.options[select.selectedIndex + by]) return;
    select.selectedIndex += by;
    select.dispatchEvent(new Event("change"));
  }

  // In a large tree a row's two paths may lie far apart, so they can be drawn alone.
  draw() {
    const { tree } = this;
    const lit = byId("alone").checked ? Object.values(routesOf(tree, this.row)).flat() : [];
    const nodes = lit.length ? [tree.nodes[0], ...lit] : tree.nodes;
    if (!this.compactChosen) byId("compact").checked = nodes.length > MOST_ROOMY_NODES;
    const size = (this.size = byId("compact").checked ? COMPACT : ROOMY);
    const lanes = assignLanes(nodes[0], new Set(nodes));
    const depth = nodes.reduce((deepest, node) => Math.max(deepest, node.depth), 0);
    const edges = nodes.slice(1).map((node) => edge(node, size));
    this.drawn = new Map(nodes.map((node) => [node, drawNode(tree, node, size)]));
    if (!this.drawn.has(this.node)) this.node = nodes[0];
    this.routes = svg("g", {});
    this.cut = svg("g", {});
    this.ring = svg("rect", { class: "ring", rx: size.letters ? 10 : 7 });
    const corner = box({ depth, lane: lanes - 1 }, size);
    const lines = svg("path", { class: "edges", d: edges.join("") });
    const layers = [lines, this.routes, ...this.drawn.values(), this.ring, this.cut];
    const extent = { width: corner.x + corner.width + 40, height: corner.y + corner.height + MARGIN };
    build(fill(byId("tree"), layers), extent, []);
  }

  redraw() {
    this.draw();
    this.light();
    this.chooseNode(this.node);
  }

  // Mark the chosen row's paths, and give the node that says most about it.
  light() {
    const routes = routesOf(this.tree, this.row);
    for (const drawn of this.drawn.values()) drawn.classList.remove("shared", "unused", "bad", "good");
    this.routes.replaceChildren();
    const parts = Object.entries(routes).filter(([, steps]) => steps.length);
    // Two paths leave a fork along one line. The nearer is drawn last, so that both colours show.
    for (const [name, steps] of parts.sort(([, a], [, b]) => b[0].lane - a[0].lane)) {
      for (const step of steps) this.drawn.get(step).classList.add(name);
      const d = steps.map((step) => edge(step, this.size)).join("");
      this.routes.append(svg("path", { class: `route ${name}`, d }));
    }
    const blamed = routes.bad?.at(-1);
    fill(this.cut, blamed ? [drawCut(blamed, this.size)] : []);
    if (routes.good?.length) this.reveal(routes.good[0]);
    return blamed ?? routes.good?.at(-1);
  }

  chooseRow() {
    const select = byId("rows");
    this.row = this.tree.rows[select.value];
    byId("previous").disabled = select.selectedIndex === 0;
    byId("next").disabled = select.selectedIndex === select.length - 1;
    if (this.row) fill(byId("conversation"), describeRow(this.tree, this.row)).scrollTop = 0;
    if (!this.drawn || byId("alone").checked) this.draw();
    this.chooseNode(this.light() ?? this.node);
  }

  chooseNode(node) {
    this.drawn.get(this.node).removeAttribute("aria-selected");
    this.drawn.get(node).setAttribute("aria-selected", true);
    byId("tree").setAttribute("aria-activedescendant", this.drawn.get(node).id);
    this.node = node;
    const { x, y, width, height } = box(node, this.size);
    build(this.ring, { x: x - 4, y: y - 4, width: width + 8, height: height + 8 }, []);
    fill(byId("node"), describeNode(this.tree, node));
    if (!this.row) fill(byId("conversation"), describePath(this.tree, node));
    this.reveal(node);
  }

  // Scroll the tree alone. `scrollIntoView` would move the page too.
  reveal(node) {
    const view = byId("viewport");
    const { x, y, width, height } = box(node, this.size);
    view.scrollLeft = Math.min(x - MARGIN, Math.max(view.scrollLeft, x + width + MARGIN - view.clientWidth));
    const hidden = y < view.scrollTop || y + height > view.scrollTop + view.clientHeight;
    if (hidden) view.scrollTop = y - view.clientHeight / 2;
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || !this.tree) return;
    const { node, tree } = this;
    const level = [...this.drawn.keys()].filter((other) => other.depth === node.depth).sort((a, b) => a.lane - b.lane);
    const moves = {
      ArrowLeft: node.parent,
      ArrowRight: node.children.find((child) => this.drawn.has(child)),
      ArrowUp: level[level.indexOf(node) - 1],
      ArrowDown: level[level.indexOf(node) + 1],
      Home: tree.nodes[0],
    };
    const shifts = { "[": ["rows", -1], "]": ["rows", 1], ",": ["trees", -1], ".": ["trees", 1] };
    if (event.key in moves) this.chooseNode(moves[event.key] ?? node);
    else if (event.key in shifts) this.shift(...shifts[event.key]);
    else return;
    event.preventDefault();
  }
}

startTheme();
if (byId("explorer")) new Explorer();
