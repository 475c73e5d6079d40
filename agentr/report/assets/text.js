// Elements and messages. Text from a run only ever becomes a text node.

const byId = (id) => document.getElementById(id);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

// Not `replaceChildren(...parts)`: a call takes only so many arguments.
function fill(element, parts) {
  element.replaceChildren();
  for (const part of parts.flat(Infinity)) if (part) element.append(part);
  return element;
}

const html = (tag, classes, ...children) => build(document.createElement(tag), { class: classes }, children);
const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const link = (href, classes, ...children) => build(document.createElement("a"), { href, class: classes }, children);
const commas = (number) => number.toLocaleString("en");
const percent = (chance) => `${Math.round(100 * chance)}%`;
const round = (value) => String(Number(value.toFixed(2)));

function button(classes, text, act) {
  const element = build(document.createElement("button"), { type: "button", class: classes }, [text]);
  element.addEventListener("click", () => act(element));
  return element;
}

const TONES = { failed: "bad", crashed: "bad", refused: "bad", solved: "good", trained: "good" };
const chip = (text, tone = Object.hasOwn(TONES, text) ? TONES[text] : "") => html("span", `chip ${tone}`, text);
const chips = (...all) => html("div", "chips", ...all);

// A browser lays out one long line in more than linear time, so a text is shown in pieces, and at first only its start.
const PIECE = 2000;
const START = { letters: 1200, lines: 14 };
const SHORT_START = { letters: 360, lines: 4 };

function endOfPiece(text, start, most) {
  const end = start + most;
  if (end >= text.length) return text.length;
  const piece = text.slice(start, end);
  const gap = Math.max(piece.lastIndexOf("\n"), 0) || piece.lastIndexOf(" ");
  if (gap > most / 4) return start + gap + 1;
  return text.codePointAt(end - 1) > 0xffff ? end - 1 : end;
}

function marked(text, wanted) {
  if (!wanted) return text;
  return text.split(wanted).map((part, place) => (place % 2 ? html("mark", "", part) : part));
}

// `wanted` matches what was searched for. Only instructions stay folded over it, since every episode has them.
function textBlock(text, classes, { wanted, start = START } = {}) {
  const lines = text.slice(0, start.letters).split("\n", start.lines).join("\n");
  const shown = endOfPiece(text, 0, lines.length);
  const block = html("pre", classes);
  const whole = () => {
    const pieces = [];
    for (let from = 0, to; from < text.length; from = to) {
      to = endOfPiece(text, from, PIECE);
      pieces.push(html("span", text.length > PIECE ? "piece" : "", marked(text.slice(from, to), wanted)));
    }
    return fill(block, pieces);
  };
  const hidesMatch = wanted?.test(text.slice(shown));
  if (text.length - shown < 200 || (hidesMatch && start === START)) return whole();
  const unfold = (pressed) => {
    const hadFocus = pressed === document.activeElement;
    pressed.remove();
    whole().tabIndex = -1;
    if (hadFocus) block.focus({ preventScroll: true });
  };
  fill(block, [marked(text.slice(0, shown), wanted)]);
  return [block, button("more", `Show all ${commas(text.length)} characters${hidesMatch ? ", which hold a match" : ""}`, unfold)];
}

// A <details> that builds its content when it is first opened.
function lazily(details, content) {
  details.addEventListener("toggle", async () => details.append(await content()), { once: true });
  return details;
}

// `view` has the chunk's `texts`, what is `wanted` or `differing`, and whether the row was `trained`.
function message([role, speaker, text, reasoning, calls, loss, note, part, prompt], view) {
  const { texts } = view;
  const own = speaker.startsWith("step ") && role === "assistant";
  const wanted = view.wanted ?? (own ? view.differing : null);
  const start = ["system", "tools"].includes(role) ? SHORT_START : START;
  const block = (number, classes) => textBlock(texts[number], classes, { wanted, start });
  const state = loss ? (view.trained ? "trained" : "loss") : note;
  const rebuilt = html("details", "prompt", html("summary", "", `The agent built a new prompt for ${speaker}`));
  return [
    part && html("div", `divider ${state}`, part),
    prompt.length > 0 && lazily(rebuilt, () => dialogue(prompt, view)),
    html(
      "div",
      `message ${role} ${own ? "own" : ""} ${state}`,
      html("span", "", speaker, state && html("b", "", state === "loss" ? "has loss" : state)),
      html(
        "div",
        "",
        texts[reasoning] && block(reasoning, "reasoning"),
        (texts[text] || !calls.length) && block(text, "content"),
        calls.map((call) => block(call, "call")),
      ),
    ),
  ];
}

const dialogue = (speeches, view) => html("div", "dialogue", speeches.map((each) => message(each, view)));
const textOf = (speech, view) => view.texts[speech[2]];
