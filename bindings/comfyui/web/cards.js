// Draws the server's reports. They contain file and tensor names, so every string is inserted as text, never as HTML.

const GOOD_OUTCOMES = new Set(["quantized", "saved", "recorded", "lora-merged"]);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// An indented line is an item of a list.
function fold(label, text) {
  const lines = text.split("\n").filter((line) => line.trim());
  const rows = lines.map((line) => element("div", line.startsWith(" ") ? "lq-item" : "lq-line", line.trim()));
  return rows.length > 0 && element("details", "", element("summary", "", label), ...rows);
}

export function bar(share) {
  const fill = element("div", "");
  fill.style.width = `${100 * share}%`;
  return element("div", "lq-bar", fill);
}

function facts(card) {
  const rows = card.facts.flatMap(({ label, value, tone, hint }, index) => {
    const text = value[0].toUpperCase() + value.slice(1).replace("->", "→");
    const extras = [index === 0 && card.bar !== null && bar(card.bar), hint && element("div", "lq-hint", hint)];
    return [element("dt", "", label), element("dd", "", element("div", `lq-value lq-${tone}`, text), ...extras)];
  });
  return rows.length > 0 && element("dl", "", ...rows);
}

export function drawMessage({ code, text, is_warning }) {
  const icon = element("i", is_warning ? "pi pi-exclamation-triangle" : "pi pi-info-circle");
  const made = element("div", is_warning ? "lq-warning" : "lq-note", icon, element("span", "", text));
  made.dataset.code = code;
  return made;
}

export function drawCard(card) {
  const warnings = card.messages.filter((it) => it.is_warning);
  const isGood = GOOD_OUTCOMES.has(card.code) && card.facts.every((fact) => fact.tone !== "bad");
  const tone = warnings.length > 0 ? "bad" : isGood ? "good" : "neutral";
  const made = element(
    "section",
    `lq-card lq-card-${tone}`,
    element("div", "lq-title", card.title),
    card.file && element("div", "lq-file", card.file),
    element("div", "lq-headline", card.headline),
    card.explanation && element("div", "", card.explanation),
    facts(card),
    ...warnings.map(drawMessage),
    ...card.messages.filter((it) => !it.is_warning).map(drawMessage),
    fold("Details", card.details.join("\n")),
    fold("Layers", card.layers),
  );
  made.dataset.code = card.code;
  return made;
}

export function drawProblem(code, headline, ...content) {
  const made = element("section", "lq-card lq-card-failed", element("div", "lq-headline", headline), ...content);
  made.dataset.code = code;
  return made;
}

// An error can have a line for every tensor, so only its first line and loadquant's explanation are shown unfolded.
export function drawFailure(run) {
  if (!run?.failure) return null;
  const [first, ...rest] = run.failure.message.split("\n");
  const isOurs = (line) => line.startsWith("loadquant: ");
  const text = [first, ...rest.filter(isOurs)].join("\n");
  const details = fold("Details", rest.filter((line) => !isOurs(line)).join("\n"));
  return drawProblem("failed", `The run failed in ${run.failure.node}`, text, details);
}

const drawn = new WeakMap();

// Redraws a container only if its data has changed, so that opened folds and the scroll position survive.
export function update(container, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(container) === key) return;
  drawn.set(container, key);
  container.replaceChildren(...draw().filter(Boolean));
}
