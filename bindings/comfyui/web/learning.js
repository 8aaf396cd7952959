// The sidebar's list of the models that are learning or have learned.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { bar, drawMessage, element } from "./cards.js";
import { refresh } from "./status.js";

function toast(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: "loadquant", detail, life: 8000 });
}

function button(name, label, title, route, body, confirmation) {
  const made = Object.assign(element("button", "", label), { name, title });
  made.onclick = async () => {
    made.disabled = true;
    try {
      const headers = { "Content-Type": "application/json" };
      const response = await api.fetchApi(route, { method: "POST", headers, body: JSON.stringify(body) });
      if (!response.ok) throw new Error(await response.text());
      if (confirmation) toast("info", confirmation);
    } catch (error) {
      toast("error", error.message);
    }
    made.disabled = false;
    refresh();
  };
  return made;
}

function drawProfile(profile, isOn) {
  const { id, code, messages } = profile;
  const forget = button("forget", "Forget", "Deletes what was learned about this model.", "/loadquant/forget", { id });
  // This is ComfyUI's own command to unload the models and clear its cache of nodes.
  const reload = button(
    "reload",
    "Reload models",
    "Unloads all models, so that the next run loads this one calibrated. Images then change slightly.",
    "/free",
    { unload_models: true, free_memory: true },
    "The next run loads its models again.",
  );
  const tone = messages.some((it) => it.is_warning) ? "bad" : ["learned", "calibrated"].includes(code) ? "good" : "neutral";
  const progress = profile.is_saving ? "Saving a run…" : profile.explanation;
  const explanation = isOn ? progress : "Not used while learning is off.";
  const made = element(
    "section",
    `lq-profile lq-card-${tone}`,
    element("div", "lq-title", `${profile.title}: ${profile.file}`),
    element(
      "div",
      "lq-actions",
      element("div", "lq-value", !isOn && code === "calibrated" ? "Learned" : profile.headline),
      isOn && code === "learned" && profile.is_loaded && reload,
      profile.runs > 0 && forget,
    ),
    code === "learning" && bar(profile.bar),
    explanation && element("div", "lq-hint", explanation),
    ...(isOn ? messages.map(drawMessage) : []),
  );
  Object.assign(made.dataset, { code, runs: profile.runs });
  return made;
}

// The models that have not been loaded since ComfyUI started are folded away.
export function drawProfiles(profiles, isOn) {
  const draw = (profile) => drawProfile(profile, isOn);
  const [current, others] = [true, false].map((wanted) => profiles.filter((it) => (isOn && it.is_loaded) === wanted));
  const stored = others.filter((it) => it.runs > 0);
  const label = `${current.length > 0 ? "Other learned" : "Learned"} profiles (${stored.length})`;
  const fold = stored.length > 0 && element("details", "", element("summary", "", label), ...stored.map(draw));
  return [...current.map(draw), fold];
}
