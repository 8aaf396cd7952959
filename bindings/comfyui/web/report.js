// Shows the text that a loadquant node returns, on the node.
import { app } from "../../scripts/app.js";

const REPORTING = /^Loadquant(?!Behind)(\w+Loader|Save|Compare)$/;

app.registerExtension({
  name: "loadquant.report",
  nodeCreated(node) {
    if (!REPORTING.test(node.comfyClass)) return;
    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input loadquant-report";
    box.readOnly = true;
    // Without the library, the description says what to get.
    box.placeholder = `${node.constructor.nodeData?.description ?? ""}\n\nThe report appears here after a run.`;
    const widget = node.addDOMWidget("report", "loadquant-report", box, {
      getValue: () => box.value,
      setValue: () => {},
      getMinHeight: () => 120,
      serialize: false, // Not an input of the prompt,
    });
    widget.serialize = false; // and not saved in the workflow.
    node.setSize([Math.max(node.size[0], 420), node.computeSize()[1]]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      box.value = (output?.text ?? []).join("\n");
    };
  },
});
