// Fetches the reports from the server, which is the only place where they are stored.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

export const SETTINGS = {
  format: "Loadquant.Format",
  budget: "Loadquant.Budget",
  cache: "Loadquant.CacheGB",
  learn: "Loadquant.Learn",
};

const listeners = [];
let latestRequest = 0;

export function onStatus(listener) {
  listeners.push(listener);
}

export async function refresh() {
  const request = ++latestRequest;
  const query = new URLSearchParams({ workflow: app.graph?.id ?? "" });
  for (const id of Object.values(SETTINGS)) query.set(id, app.extensionManager.setting.get(id) ?? "");
  try {
    const response = await api.fetchApi(`/loadquant/status?${query}`);
    const status = await response.json();
    // Answers can arrive out of order.
    if (request === latestRequest) listeners.forEach((listener) => listener(status));
  } catch (error) {
    // The server may be restarting. It sends a status event when it is back.
    console.warn("loadquant: could not update the reports", error);
  }
}

app.registerExtension({
  name: "loadquant.status",
  init() {
    const href = new URL("style.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },
  setup() {
    // ComfyUI sends this event to every page whenever a run is queued, starts or ends.
    api.addEventListener("status", refresh);
    api.addEventListener("loadquant.report", ({ detail: { toast } }) => {
      refresh();
      // The sidebar tab already shows everything that the toast would.
      if (!toast || app.extensionManager.sidebarTab?.activeSidebarTabId === "loadquant") return;
      const detail = toast.lines.join("\n").replaceAll(" -> ", " → ");
      app.extensionManager.toast.add({ severity: toast.severity, summary: "loadquant", detail, life: 12000 });
    });
    refresh();
  },
  // ComfyUI calls this after it opens a workflow, switches tabs or undoes a change.
  afterConfigureGraph() {
    refresh();
  },
});
