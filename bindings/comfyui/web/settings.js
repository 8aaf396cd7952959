// The settings that quantize every workflow.
import { app } from "../../scripts/app.js";
import { SETTINGS, refresh } from "./status.js";

// The server supplies the formats that this ComfyUI can load, with the loader's definition.
export const formats = [
  { value: "off", text: "Off" },
  { value: "auto", text: "Automatic" },
];

// The dialog lists a group's settings from the last to the first.
const settings = [
  {
    id: SETTINGS.learn,
    name: "Learn from my generations",
    tooltip:
      "Watches a few runs of each model that loadquant quantizes, and then stops. From its next load, the model is " +
      "more accurate at the same size. The environment variable LOADQUANT_LEARN overrides this.",
    type: "boolean",
    defaultValue: false,
  },
  {
    id: SETTINGS.cache,
    name: "Disk cache size in GB",
    tooltip:
      "Keeps quantized models in models/loadquant_cache, so that they need not be converted again. Empty or 0 turns " +
      "the cache off. The environment variable LOADQUANT_CACHE_GB overrides this.",
    // A number field would drop the point of 1.5 or the comma of 1,5, depending on the browser's language.
    type: "text",
    defaultValue: "",
    attrs: { placeholder: "No cache" },
  },
  {
    id: SETTINGS.budget,
    name: "Memory budget for each model in GiB",
    tooltip:
      "A size such as 12, a share such as 40%, or gpu for whatever fits in your VRAM. Each model is quantized only " +
      "as much as needed to fit, even if you choose a format. The environment variable LOADQUANT_BUDGET overrides this.",
    type: "text",
    defaultValue: "",
    attrs: { placeholder: "No limit" },
  },
  {
    id: SETTINGS.format,
    name: "Quantize models as they load",
    tooltip:
      "Applies to ComfyUI's own loaders in every workflow. Automatic picks a format that is fast on this machine and " +
      "keeps the quality high. The environment variable LOADQUANT_ALL overrides this.",
    type: "combo",
    defaultValue: "off",
    options: () => formats,
    attrs: { style: "width: 24rem", scrollHeight: "26rem" },
  },
];

app.registerExtension({
  name: "loadquant.settings",
  settings: settings.map((setting) => ({
    ...setting,
    category: ["loadquant", "Every workflow", setting.id],
    // ComfyUI calls this once at startup, and then just before it applies each new value.
    onChange: (_, previous) => void (previous === undefined || setTimeout(refresh)),
  })),
  beforeRegisterNodeDef(_, definition) {
    if (definition.name !== "LoadquantDiffusionLoader") return;
    const [choices, { labels, float_formats }] = definition.input.optional.format;
    const offered = choices.filter((format) => !float_formats.includes(format));
    formats.splice(1, Infinity, ...offered.map((value) => ({ value, text: labels[value] })));
  },
});
