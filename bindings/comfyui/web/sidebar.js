// The sidebar tab. It shows the setting, and what happened to each model in the latest run.
import { app } from "../../scripts/app.js";
import { drawCard, drawFailure, drawProblem, element, update } from "./cards.js";
import { FORMAT_SETTING, formats } from "./settings.js";
import { onStatus, refresh } from "./status.js";

const INTRODUCTION =
  "loadquant shrinks models while they load, so that they need less VRAM. On many GPUs they also run faster. " +
  "Your model files are not changed.";
const STATES = { running: "Running now", finished: "Last run", failed: "Last run", cancelled: "Last run (cancelled)" };

const introduction = element("p", "lq-introduction", INTRODUCTION);
const [setting, results] = [element("div", "lq-setting"), element("div", "lq-results")];
const panel = element("div", "loadquant-panel loadquant", element("h2", "", "loadquant"), introduction, setting, results);

function drawSetting(format, isForced) {
  const menu = element("select", "", ...formats.map(({ text, value }) => new Option(text, value)));
  if (!formats.some(({ value }) => value === format)) menu.append(new Option(format, format));
  Object.assign(menu, { value: format, disabled: isForced });
  menu.onchange = () => app.extensionManager.setting.set(FORMAT_SETTING, menu.value);
  const hint = isForced
    ? "This is set by the environment variable LOADQUANT_ALL."
    : format === "off"
      ? "To turn it on, choose Automatic here, then run any workflow."
      : "Applies to every workflow. Settings has a memory budget and a disk cache.";
  return [element("label", "", "Quantize models as they load", menu), element("div", "lq-hint", hint)];
}

function drawResults(run, problem, workflow) {
  const cards = run?.nodes.flatMap((node) => node.cards) ?? [];
  cards.sort((a, b) => a.is_minor - b.is_minor);
  const origin = run?.workflow === workflow ? "" : run?.workflow ? ", in another workflow" : ", through the API";
  const isUnused = run?.state === "finished" && cards.length === 0;
  return [
    problem && drawProblem("no-library", "loadquant is not fully installed", problem),
    run && element("h3", "", STATES[run.state] + origin),
    drawFailure(run),
    ...cards.map(drawCard),
    isUnused && element("p", "lq-unused", "loadquant did not load any model in this run."),
  ];
}

onStatus(({ latest_run: run, forced_format: forced, problem }) => {
  const [format, workflow] = [forced ?? app.extensionManager.setting.get(FORMAT_SETTING), app.graph?.id];
  update(setting, [format, forced, formats], () => drawSetting(format, forced !== null));
  update(results, [run, problem, workflow], () => drawResults(run, problem, workflow));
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
