// One episode, row or fault, and the findings under a group.

const FINDINGS_AT_ONCE = 3;
const WORD = /[\p{L}\p{N}_]+(?:\.\d+)*/gu;

// The chance of success along a failed episode, with the blamed step beside the actor's other replies.
function chancePlot({ chances, step, steps, before, after }) {
  const [width, top, bottom, left, right] = [260, 8, 84, 36, 250];
  const last = Math.max(steps, chances.at(-1).step, 1);
  const x = (place) => left + 6 + ((right - left - 12) * place) / last;
  const y = (chance) => bottom - chance * (bottom - top);
  const dot = (classes, place, chance, title) =>
    svg("circle", { class: classes, cx: x(place), cy: y(chance), r: classes || last < 30 ? 3.5 : 1.5 }, svg("title", {}, title));
  const earlier = chances.findLast((each) => each.step < step);
  const told = chances.map((each) => `${percent(each.chance)} after step ${each.step}`).join(", ");
  const rival = step && before !== null;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} 104`, role: "img", "aria-label": `The chance of success: ${told}` },
    [0, 0.5, 1].map((chance) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(chance), y2: y(chance) }),
      svg("text", { x: left - 4, y: y(chance) + 4, "text-anchor": "end" }, percent(chance)),
    ]),
    [...new Set([0, step ?? 0, last])]
      .filter((place) => place === step || !step || Math.abs(x(place) - x(step)) > 26)
      .map((place) => svg("text", { x: x(place), y: 100, "text-anchor": "middle" }, place ? String(place) : "start")),
    step && svg("path", { class: "alarm", d: `M${x(step)} ${top}V${bottom}` }),
    rival && earlier && svg("path", { class: "rival", d: `M${x(earlier.step)} ${y(earlier.chance)}L${x(step)} ${y(before)}` }),
    svg("polyline", { points: chances.map((each) => `${x(each.step)},${y(each.chance)}`).join(" ") }),
    chances.map((each) => dot("", each.step, each.chance, `${percent(each.chance)}; rollouts: ${each.rollouts}`)),
    rival && dot("good", step, before, `${percent(before)} after the other replies`),
    step && after !== null && dot("bad", step, after, `${percent(after)} after this reply`),
  );
  return html("figure", "chance line", html("h4", "", "Chance of success, by step"), plot);
}

// Match the words of a reply that its rival lacks, unless that is most of them.
function differing(own, rival, { texts }) {
  const wordsOf = ([, , text, , calls]) =>
    new Set([text, ...calls].map((number) => texts[number]).join(" ").slice(0, PIECE).match(WORD));
  const [ours, theirs] = [wordsOf(own), wordsOf(rival)];
  const lacking = [...ours].filter((word) => !theirs.has(word)).map((word) => word.replaceAll(".", "\\."));
  if (!lacking.length || lacking.length > 0.6 * ours.size) return null;
  return new RegExp(`(?<![\\p{L}\\p{N}_])(${lacking.join("|")})(?![\\p{L}\\p{N}_]|\\.\\d)`, "u");
}

function side(tone, title, remark, [speeches, rival = []], shared) {
  const view = { ...shared, differing: speeches.length && rival.length ? differing(speeches[0], rival[0], shared) : null };
  const heading = html("h4", "", title, remark && html("small", "", remark));
  return speeches.length > 0 && html("div", `side ${tone}`, heading, dialogue(speeches, view));
}

function findingParts(finding, view) {
  const { before, after, confirmed, failed, better, betterId } = finding;
  const [detail, reason] = [textOf(finding.detail, view), textOf(finding.reason, view)];
  const sides = html(
    "div",
    "sides",
    side("bad", confirmed ? "Failed reply" : "Suspected reply", after !== null && `${percent(after)} succeed after it`, [failed, better], view),
    side("good", "Better reply", before !== null && `${percent(before)} after the other replies`, [better, failed], view),
    finding.chances.length > 1 && chancePlot(finding),
  );
  if (betterId) sides.querySelector(".side.good")?.append(link(`#item/${betterId}`, "aside", "Open that episode"));
  return [detail && textBlock(detail, "prose"), reason && textBlock(`Reason for the reward: ${reason}`, "prose"), sides];
}

async function findingCard(entry, filters) {
  const { body, view } = await openEntry(entry);
  const { iteration, result } = entry.facets;
  const { step, steps, confirmed } = body.finding;
  const labels = chips(
    step ? chip(`step ${step} of ${steps}`) : chip(result),
    iteration && chip(`iteration ${iteration}`),
    step && chip(confirmed ? "confirmed by replay" : "unconfirmed", confirmed ? "good" : ""),
  );
  const heading = html("div", "heading", link(address(`item/${entry.id}`, filters), "task", entry.task), labels);
  return html("article", "finding", heading, !step && html("pre", "", entry.preview), findingParts(body.finding, view));
}

async function groupFindings(name) {
  const filters = new URLSearchParams({ group: name });
  const waiting = filtered(await unpack("index"), filters).sort((a, b) => a.rank - b.rank);
  const [list, all] = [html("div", ""), link(address("find", filters), "", `List all ${commas(waiting.length)}`)];
  const more = button("", "Show more", async () => {
    const cards = await Promise.all(waiting.splice(0, FINDINGS_AT_ONCE).map((entry) => findingCard(entry, filters)));
    list.append(...cards);
    if (more === document.activeElement) cards[0]?.querySelector("a").focus();
    more.hidden = !waiting.length;
  });
  more.click();
  return html("div", "findings", list, html("div", "controls", more, all));
}

function itemParts(entry, { body, view }) {
  const [rejected, chosen] = body.pair ?? [[], []];
  const conversation = dialogue(body.speeches, view);
  const unfold = (pressed) => {
    for (const each of conversation.querySelectorAll(".more")) each.click();
    pressed.disabled = true;
  };
  const blamed = conversation.querySelector(".message.blamed");
  const jump = () => Object.assign(blamed, { tabIndex: -1 }).focus();
  return [
    body.sentences?.length > 0 && html("p", "lead", body.sentences.join(" ")),
    body.finding && html("div", "card finding", findingParts(body.finding, view)),
    body.blamed?.length > 0 && html("div", "card sides", side("bad", "The blamed step", "It is no reply of this row", [body.blamed], view)),
    body.speeches.length > 0 &&
      html(
        "div",
        "card",
        html(
          "div",
          "controls tools",
          blamed && button("", "Go to the blamed step", jump),
          conversation.querySelector(".more") && button("", "Unfold every message", unfold),
        ),
        conversation,
        body.pair && html("div", "sides", side("bad", "Rejected", "", [rejected, chosen], view), side("good", "Chosen", "", [chosen, rejected], view)),
      ),
  ];
}

async function showItem(id, parameters, current) {
  const filters = new URLSearchParams([...parameters].filter(([name]) => !["row", "node"].includes(name)));
  const index = await unpack("index");
  const entry = index.find((each) => each.id === id || each.alias === id);
  if (!entry) {
    fill(byId("item"), [html("h2", "", "Not in this report"), html("p", "lead", "The link may be from another. ", link("#find", "", "Search this one."))]);
    return;
  }
  const opened = await openEntry(entry, filters.get("q"));
  const matches = filtered(await search(filters.get("q") ?? ""), filters.size ? filters : [["type", entry.facets.type]]);
  if (!current()) return;
  const { body, view } = opened;
  const place = matches.indexOf(entry);
  const neighbour = (by, text, key) => {
    const other = place >= 0 && matches[place + by];
    return other && build(link(address(`item/${other.id}`, filters), "button"), { "data-key": key }, [text]);
  };
  const tree = index.find((each) => each.id === body.tree);
  const task = view.texts[body.task];
  fill(byId("item"), [
    html(
      "div",
      "controls",
      link(address("find", filters, { page: place >= PAGE && filters.size && Math.floor(place / PAGE) + 1 }), "button", "List"),
      neighbour(-1, "← Previous", ","),
      neighbour(1, "Next →", "."),
      place >= 0 && html("small", "", `${commas(place + 1)} of ${commas(matches.length)}`),
      link(address("find", { task: entry.task }), "apart", "All of this task"),
      tree && link(address(`item/${tree.id}`, { row: id }), "", "Its tree"),
    ),
    html("h2", "task", entry.task),
    task.length > entry.task.length + 20 && textBlock(task, "prose"),
    chips([...labelsOf(entry), entry.facets.env, entry.facets.stage, ...(body.facts ?? [])].filter(Boolean).map((each) => chip(each))),
    body.nodes ? new Explorer(entry, opened, parameters).element : itemParts(entry, opened),
  ]);
}
