// The tree explorer.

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

const ROOMY = { width: 140, height: 34, root: 46, gap: 22, lane: 42, letters: 19 };
const COMPACT = { width: 14, height: 14, root: 14, gap: 14, lane: 22, letters: 0 };
const MARGIN = 16;
const MOST_ROOMY_NODES = 120;
const SIGNS = { refused: "×", reflection: "↺" };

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

function twoLines(text, letters) {
  const flat = text.slice(0, 4 * letters).replace(/\s+/g, " ");
  if (flat.length <= letters) return [flat];
  const space = flat.lastIndexOf(" ", letters);
  const end = space > letters / 3 ? space : letters;
  const rest = flat.slice(end).trim();
  return [flat.slice(0, end), rest.length > letters ? `${rest.slice(0, letters - 1)}…` : rest];
}

function drawNode(node, size) {
  const { x, y, width, height } = box(node, size);
  const signs = [SIGNS[node.kind], node.verdict === "bad" && "!"].filter(Boolean);
  const lines = size.letters ? twoLines([...signs, node.name].join(" "), size.letters) : signs.slice(0, 1);
  const middle = y + height / 2 + 4;
  const texts = lines.map((line, index) =>
    svg("text", { x: x + (size.letters ? 7 : 3.7), y: middle + 13 * (index - (lines.length - 1) / 2) }, line),
  );
  const shade = node.chance === undefined ? "" : `v${Math.ceil(5 * Math.min(1, Math.max(0, node.chance)))}`;
  return svg(
    "g",
    { id: `node-${node.id}`, class: `node ${shade}`, role: "treeitem", "aria-level": node.depth + 1 },
    svg("title", {}, `${node.name}; ${chanceOf(node)}`),
    svg("rect", { x, y, width, height, rx: size.letters ? 7 : 4 }),
    texts,
    node.outcome !== undefined && svg("text", { class: "outcome", x: x + width + 7, y: middle }, round(node.outcome)),
  );
}

function drawBlame(node, size) {
  const { x, y, width } = box(node, size);
  const [left, top] = size.letters ? [x + width - 52, y - 7] : [x - 16, y - 12];
  const tag = svg("rect", { x: left, y: top, width: 46, height: 12, rx: 3 });
  return svg("g", { class: "cut" }, tag, svg("text", { x: left + 23, y: top + 9 }, "BLAMED"));
}

const KINDS = { refused: "refused", setback: "value fell below a sibling's", stray: "on no best path", reflection: "reflection" };
const chanceOf = (node) => (node.chance === undefined ? "no rollout ended" : `chance of success ${percent(node.chance)}`);

function describeNode(node, view) {
  const facts = chips(
    chip(chanceOf(node)),
    node.visits && chip(`visits: ${node.visits}`),
    node.kind in KINDS && chip(KINDS[node.kind], node.kind === "reflection" ? "" : "bad"),
    ["useless", "useful"].includes(node.solver) && chip(`solver: ${node.solver}`, node.solver === "useful" ? "good" : "bad"),
    node.reward && chip(`reward ${round(node.reward)}`),
    node.ending && chip(node.ending),
    node.outcome !== undefined && chip(`outcome ${round(node.outcome)}`),
    node.verdict && chip(`verdict: ${node.verdict}`, node.verdict),
  );
  const heading = html("h3", "", node.parent ? `Step ${node.depth}` : "The start");
  return [heading, facts, dialogue([...node.speeches, ...(node.remarks ?? [])], view)];
}

class Explorer {
  constructor(entry, { body, view }, parameters) {
    Object.assign(this, { entry, view, parameters, rows: body.rows, nodes: [] });
    for (const stored of body.nodes) {
      const parent = this.nodes[stored.parent];
      const node = { ...stored, id: this.nodes.length, parent, children: [], depth: parent ? parent.depth + 1 : 0 };
      parent?.children.push(node);
      this.nodes.push(node);
    }
    this.element = byId("explorer").content.firstElementChild.cloneNode(true);
    for (const part of this.element.querySelectorAll("[id]")) this[`$${part.id}`] = part;
    const none = new Option(this.rows.length ? "None: follow the chosen node" : "This tree gave no rows", "");
    fill(this.$rows, [this.rows.map((row, index) => new Option(`${index + 1}. ${row.name}`, row.id)), none]);
    const wanted = this.nodes[parseInt(parameters.get("node"))];
    const asked = parameters.get("row") ?? (wanted ? "" : this.rows[0]?.id);
    this.$rows.value = this.rows.some((row) => row.id === asked) ? asked : "";
    this.$compact.checked = this.nodes.length > MOST_ROOMY_NODES;
    this.$rows.addEventListener("change", () => this.chooseRow());
    for (const option of [this.$compact, this.$alone]) option.addEventListener("change", () => this.chooseRow(this.node));
    this.$tree.addEventListener("keydown", (event) => this.press(event));
    this.$tree.addEventListener("click", ({ target }) => {
      const drawn = target.closest(".node");
      if (drawn) this.chooseNode(this.nodes[drawn.id.slice("node-".length)]);
    });
    queueMicrotask(() => this.chooseRow(wanted)); // once it is in the page, and can scroll
  }

  // In a large tree a row's two paths may lie far apart, so they can be drawn alone.
  draw(routes, blamed) {
    const lit = new Set(Object.values(routes).flat());
    const nodes = this.$alone.checked && lit.size ? [this.nodes[0], ...lit] : this.nodes;
    const size = (this.size = this.$compact.checked ? COMPACT : ROOMY);
    const lanes = assignLanes(nodes[0], new Set(nodes));
    const depth = nodes.reduce((deepest, node) => Math.max(deepest, node.depth), 0);
    const lines = (classes, steps) => svg("path", { class: classes, d: steps.map((node) => edge(node, size)).join("") });
    this.drawn = new Map(nodes.map((node) => [node, drawNode(node, size)]));
    // Two paths leave a fork along one line. The nearer is drawn last, so that both colours show.
    const parts = Object.entries(routes).filter(([, steps]) => steps.length).sort(([, a], [, b]) => b[0].lane - a[0].lane);
    for (const [name, steps] of parts) for (const step of steps) this.drawn.get(step).classList.add(name);
    this.ring = svg("rect", { class: "ring", rx: size.letters ? 10 : 7 });
    const corner = box({ depth, lane: lanes - 1 }, size);
    build(this.$tree, { width: corner.x + corner.width + 40, height: corner.y + corner.height + MARGIN }, [
      lines("edges", nodes.slice(1)),
      parts.map(([name, steps]) => lines(`route ${name}`, steps)),
      [...this.drawn.values()],
      this.ring,
      blamed.map((node) => drawBlame(node, size)),
    ]);
  }

  async chooseRow(node) {
    const row = (this.row = this.rows.find((each) => each.id === this.$rows.value));
    const found = Object.entries(row?.routes ?? {}).map(([name, ids]) => [name, ids.map((id) => this.nodes[id])]);
    const { blamed = [], ...routes } = Object.fromEntries(found);
    this.draw(routes, blamed);
    if (routes.good?.length) this.reveal(routes.good[0]);
    this.chooseNode([node, blamed[0], routes.good?.at(-1), this.node, this.nodes[0]].find((each) => this.drawn.has(each)));
    if (!row) return;
    const entry = (await unpack("index")).find((each) => each.id === row.id);
    const opened = await openEntry(entry, this.parameters.get("q"));
    if (this.row !== row) return;
    const labels = chips(labelsOf(entry).map((each) => chip(each)), link(`#item/${row.id}`, "", "Open alone"));
    fill(this.$conversation, [labels, itemParts(entry, opened)]).scrollTop = 0;
    this.$conversation.dataset.row = row.id;
  }

  chooseNode(node) {
    this.drawn.get(this.node)?.removeAttribute("aria-selected");
    this.drawn.get(node).setAttribute("aria-selected", true);
    this.$tree.setAttribute("aria-activedescendant", `node-${node.id}`);
    this.node = node;
    const { x, y, width, height } = box(node, this.size);
    build(this.ring, { x: x - 4, y: y - 4, width: width + 8, height: height + 8 }, []);
    fill(this.$node, describeNode(node, this.view));
    if (!this.row) {
      const path = dialogue([this.nodes[0], ...pathTo(node)].flatMap((step) => step.speeches), this.view);
      fill(this.$conversation, [html("div", "card", html("h3", "", "The path to this node"), path)]).dataset.row = "";
    }
    this.reveal(node);
    rewriteAddress(address(`item/${this.entry.id}`, this.parameters, { row: this.row?.id, node: String(node.id) }));
  }

  // Scroll the tree alone. `scrollIntoView` would move the page too.
  reveal(node) {
    const view = this.$viewport;
    const { x, y, width, height } = box(node, this.size);
    view.scrollLeft = Math.min(x - MARGIN, Math.max(view.scrollLeft, x + width + MARGIN - view.clientWidth));
    const hidden = y < view.scrollTop || y + height > view.scrollTop + view.clientHeight;
    if (hidden) view.scrollTop = y - view.clientHeight / 2;
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const { node, $rows } = this;
    const level = [...this.drawn.keys()].filter((other) => other.depth === node.depth).sort((a, b) => a.lane - b.lane);
    const moves = {
      ArrowLeft: node.parent,
      ArrowRight: node.children.find((child) => this.drawn.has(child)),
      ArrowUp: level[level.indexOf(node) - 1],
      ArrowDown: level[level.indexOf(node) + 1],
      Home: this.nodes[0],
    };
    const option = $rows.options[$rows.selectedIndex + { "[": -1, "]": 1 }[event.key]];
    if (event.key in moves) this.chooseNode(moves[event.key] ?? node);
    else if (option) {
      option.selected = true;
      this.chooseRow();
    } else return;
    event.preventDefault();
  }
}
