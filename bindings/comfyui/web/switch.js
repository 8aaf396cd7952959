// The switch's settings, and the verdicts of the loaders that it has stepped behind, wherever those lie.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const formats = ["off", "auto"];
const reports = new Map(); // Of each node in the latest run.
const heard = new Set(); // The nodes that have reported in the present run.
let hasTab = false;
const panel = document.createElement("div");
panel.className = "loadquant-verdicts";
panel.style.cssText = "padding: 12px; height: 100%; overflow: auto; font-size: 13px";

// Reports hold file and tensor names, so they only ever become text.
function element(tag, text, style) {
  const made = document.createElement(tag);
  made.textContent = text;
  made.style.cssText = `white-space: pre-wrap; overflow-wrap: anywhere; ${style}`;
  return made;
}

function entry(report) {
  const [summary, ...layers] = report.split("\n\n");
  const [verdict, ...rest] = summary.split("\n");
  const section = element("section", "", "margin-bottom: 16px");
  section.append(element("div", verdict, "font-weight: bold"), element("div", rest.join("\n"), ""));
  if (layers.length > 0) {
    const details = element("details", "", "");
    details.append(element("summary", "Layers", "cursor: pointer"), element("div", layers.join("\n\n"), ""));
    section.append(details);
  }
  return section;
}

function draw() {
  const entries = [...reports.values()].reverse().map(entry);
  panel.replaceChildren(...(entries.length > 0 ? entries : [element("div", "The last run did not use the switch.", "")]));
}

function forgetEarlierRuns() {
  for (const node of reports.keys()) if (!heard.has(node)) reports.delete(node);
  draw();
}

function show(node, report, { lines, severity }) {
  heard.add(node);
  if (reports.get(node) === report) return; // ComfyUI sends a cached node's output again on each run.
  if (!hasTab) {
    hasTab = true;
    app.extensionManager.registerSidebarTab({
      id: "loadquant",
      icon: "pi pi-bolt",
      title: "loadquant",
      tooltip: "What loadquant did to each model",
      type: "custom",
      render: (container) => container.replaceChildren(panel),
    });
  }
  reports.delete(node);
  reports.set(node, report);
  draw();
  app.extensionManager.toast.add({ severity, summary: "loadquant", detail: lines.join("\n"), life: 12000 });
}

// The dialog lists a group's settings from the last to the first.
const settings = [
  {
    id: "Loadquant.CacheGB",
    name: "Cache size in GB",
    tooltip: "Keeps converted models in models/loadquant_cache. 0 is off. LOADQUANT_CACHE_GB overrides it.",
    type: "number",
    defaultValue: 0,
    attrs: { min: 0 },
  },
  {
    id: "Loadquant.Budget",
    name: "Budget for each model",
    tooltip:
      "Empty for none. With a size such as 12 (GiB) or 12GB, a share such as 40%, or gpu, a model is converted only as " +
      "far as it takes to fit, down to 4 bits. LOADQUANT_BUDGET overrides it.",
    type: "text",
    defaultValue: "",
  },
  {
    id: "Loadquant.Format",
    name: "Quantize behind the stock loaders",
    tooltip: "auto times each format on this machine, once, and takes the best. LOADQUANT_ALL overrides it.",
    type: "combo",
    defaultValue: "off",
    options: () => formats,
  },
];

app.registerExtension({
  name: "loadquant.switch",
  settings: settings.map((setting) => ({ ...setting, category: ["loadquant", "Every workflow", setting.id] })),
  beforeRegisterNodeDef(_, definition) {
    if (definition.name !== "LoadquantDiffusionLoader") return;
    const [choices, { float_formats }] = definition.input.optional.format;
    formats.splice(1, Infinity, ...choices.filter((format) => !float_formats.includes(format)));
  },
  setup() {
    api.addEventListener("execution_start", () => heard.clear());
    api.addEventListener("execution_success", forgetEarlierRuns);
    api.addEventListener("executed", ({ detail }) => {
      const report = detail.output?.loadquant?.[0];
      if (report) show(detail.node, report, detail.output.loadquant_toast[0]);
    });
  },
});
