// The sidebar tab. It shows the setting, and what happened to each model in the latest run.
import { app } from "../../scripts/app.js";
import { drawCard, drawFailure, drawMessage, drawProblem, element, update } from "./cards.js";
import { drawProfiles } from "./learning.js";
import { formats } from "./settings.js";
import { SETTINGS, onStatus, refresh } from "./status.js";

const INTRODUCTION =
  "loadquant shrinks models while they load, so that they need less VRAM. On many GPUs they also run faster. " +
  "Your model files are not changed.";
const STATES = { running: "Running now", finished: "Last run", failed: "Last run", cancelled: "Last run (cancelled)" };
// Cards with these titles come first, in this order.
const ORDER = ["Comparison", "Diffusion model", "Checkpoint", "Text encoder"];

// The controls are made once, so that an update does not interrupt typing.
const controls = {
  [SETTINGS.format]: element("select", ""),
  [SETTINGS.budget]: Object.assign(element("input", ""), { placeholder: "No limit" }),
  [SETTINGS.cache]: Object.assign(element("input", ""), { placeholder: "No cache" }),
  [SETTINGS.learn]: Object.assign(element("input", ""), { type: "checkbox" }),
};
for (const [id, control] of Object.entries(controls)) {
  control.name = id;
  control.oninput = () => app.extensionManager.setting.set(id, id === SETTINGS.learn ? control.checked : control.value);
}

const introduction = element("p", "lq-introduction", INTRODUCTION);
const [hints, results] = [element("div", "lq-setting-hints"), element("div", "lq-results")];
const [learningHint, profiles] = [element("div", "lq-hint lq-learning-hint"), element("div", "lq-profiles")];
const checkbox = element("label", "lq-learning", controls[SETTINGS.learn], "Learn from my generations");
const form = element(
  "div",
  "lq-settings",
  element("label", "", "Quantize models as they load", controls[SETTINGS.format]),
  element("label", "", "Memory budget (GiB)", controls[SETTINGS.budget]),
  element("label", "", "Disk cache (GB)", controls[SETTINGS.cache]),
);
const panel = element("div", "loadquant-panel loadquant", element("h2", "", "loadquant"));
panel.append(introduction, form, hints, checkbox, learningHint, profiles, results);

function updateControls(settings) {
  const format = settings[SETTINGS.format].value || "off";
  const isListed = formats.some(({ value }) => value === format);
  const choices = isListed ? formats : [...formats, { text: format, value: format }];
  update(controls[SETTINGS.format], choices, () => choices.map(({ text, value }) => new Option(text, value)));
  for (const [id, { value, variable, problem }] of Object.entries(settings)) {
    const control = controls[id];
    if (id === SETTINGS.format) control.value = format;
    else if (id === SETTINGS.learn) control.checked = value === "on";
    else if (control !== document.activeElement) control.value = variable ? value : app.extensionManager.setting.get(id);
    control.disabled = variable !== null;
    control.ariaInvalid = String(problem !== null);
  }
}

function drawHints(settings) {
  const [format, budget, all] = [settings[SETTINGS.format], settings[SETTINGS.budget], Object.values(settings)];
  const lines = [
    format.value &&
      "Applies to ComfyUI's own loaders in every workflow. loadquant's loader nodes have their own settings.",
    format.value && budget.value && !budget.problem && "Each model is quantized only as much as the budget requires.",
    !format.value && !format.variable && "To turn it on, choose Automatic here, then run any workflow.",
    ...all.map(({ variable }) => variable && `The environment variable ${variable} overrides its setting.`),
  ];
  return [
    element("div", "lq-hint", lines.filter(Boolean).join(" ")),
    ...all.map(({ problem }) => problem && drawMessage({ code: "invalid-setting", text: problem, is_warning: true })),
  ];
}

// Returns a code and a text.
function describeLearning(settings, profiles) {
  if (settings[SETTINGS.learn].value !== "on") {
    return ["off", "Watches a few runs of each quantized model, and then makes it more accurate at the same size."];
  }
  if (profiles.some((profile) => profile.is_loaded)) return ["active", ""];
  if (settings[SETTINGS.format].value) return ["waiting", "Run any workflow. Each quantized model appears here."];
  return ["not-quantizing", "Only quantized models learn. Turn on quantizing above, or use a loadquant loader node."];
}

// A comparison's two models usually come from the same file. The text encoder is shared, so it has no role.
function titleWithRole({ title, role }) {
  return role && title !== "Text encoder" ? `${title} (${role})` : title;
}

function drawResults(run, problem, activity) {
  const rank = ({ title }) => (ORDER.includes(title) ? ORDER.indexOf(title) : ORDER.length);
  const cards = run?.nodes.flatMap(({ cards, role }) => cards.map((card) => ({ ...card, role }))) ?? [];
  cards.sort((a, b) => a.is_minor - b.is_minor || rank(a) - rank(b));
  const isUnused = run?.state === "finished" && cards.length === 0;
  return [
    problem && drawProblem("no-library", "loadquant is not fully installed", problem),
    run && element("h3", "", STATES[run.state] + (run.workflow ? "" : ", through the API")),
    activity && element("p", "lq-activity", element("i", "pi pi-spin pi-spinner"), " ", activity),
    drawFailure(run),
    ...cards.map((card) => drawCard({ ...card, title: titleWithRole(card) })),
    isUnused && element("p", "lq-unused", "loadquant did not load any model in this run."),
  ];
}

onStatus(({ latest_run: run, settings, problem, activity, learning }) => {
  updateControls(settings);
  update(hints, settings, () => drawHints(settings));
  const [code, text] = describeLearning(settings, learning);
  [learningHint.dataset.code, learningHint.textContent] = [code, text];
  update(profiles, [learning, code], () => drawProfiles(learning, code !== "off"));
  update(results, [run, problem, activity], () => drawResults(run, problem, activity));
  introduction.hidden = run?.nodes.length > 0;
  results.dataset.state = run?.state ?? "none";
});

app.registerExtension({
  name: "loadquant.sidebar",
  setup() {
    app.extensionManager.registerSidebarTab({
      id: "loadquant",
      icon: "pi pi-bolt",
      title: "loadquant",
      tooltip: "loadquant: the size, speed and quality of your models",
      type: "custom",
      render(container) {
        if (panel.parentNode === container) return;
        container.replaceChildren(panel);
        refresh();
      },
    });
  },
});
