// Shows each loadquant node's report on the node, and describes the choices in its format menu.
import { app } from "../../scripts/app.js";
import { drawCard, drawFailure, element, update } from "./cards.js";
import { onStatus } from "./status.js";

const REPORTING = /^Loadquant(?!Behind)(\w+Loader|Save|Compare|Record)$/;
const boxes = new WeakMap();

// Yields each node with its id in a prompt. Inside a subgraph, that id has the subgraph node's id as a prefix.
function* allNodes(graph, prefix = "") {
  for (const node of graph?.nodes ?? []) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* allNodes(node.subgraph, `${prefix}${node.id}:`);
  }
}

function show(node, run, cards = []) {
  update(boxes.get(node), [run?.failure, cards], () => {
    if (run?.failure || cards.length > 0) return [drawFailure(run), ...cards.map(drawCard)];
    // If the library is missing, the description says what to install.
    const description = node.constructor.nodeData?.description;
    return [element("p", "lq-hint", description), element("p", "lq-hint", "The report appears here after a run.")];
  });
}

onStatus(({ workflow_run: run }) => {
  for (const [id, node] of allNodes(app.graph)) {
    if (boxes.has(node)) show(node, run, run?.nodes.find((it) => it.id === id && it.type === node.comfyClass)?.cards);
  }
});

app.registerExtension({
  name: "loadquant.nodes",
  nodeCreated(node) {
    if (!REPORTING.test(node.comfyClass)) return;
    const labels = node.constructor.nodeData?.input?.optional?.format?.[1].labels;
    const format = labels && node.widgets.find((widget) => widget.name === "format");
    if (format) format.options.getOptionLabel = (value) => labels[value] ?? value ?? "";

    const box = element("div", "loadquant-report loadquant");
    boxes.set(node, box);
    show(node, null);
    // The first `serialize` keeps the box out of the prompt, and the second keeps it out of the saved workflow.
    const widget = node.addDOMWidget("report", "loadquant-report", box, { getMinHeight: () => 220, serialize: false });
    widget.serialize = false;
    node.setSize([Math.max(node.size[0], 420), node.computeSize()[1]]);
  },
});
