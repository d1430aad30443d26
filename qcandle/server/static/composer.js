// The field for the next message, and its attachments.

import { $, button, element, submitOnEnter } from "./dom.js";

const ACCEPTED = { image: ["image/"], audio: ["audio/", "video/"] };

let attachments = [];
let inputs = [];

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

function show() {
  const chips = attachments.map((each) => {
    const remove = () => {
      attachments = attachments.filter((other) => other !== each);
      show();
      $("prompt").focus();
    };
    const preview = each.image && element("img", { src: each.image, alt: "" });
    return element("li", { className: "chip" }, preview, each.name, button("✕", remove, { ariaLabel: `Remove ${each.name}` }));
  });
  $("attachments").replaceChildren(...chips);
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight}px`;
}

async function attach(files) {
  for (const file of [...files]) {
    const kind = inputs.find((each) => ACCEPTED[each].some((type) => file.type.startsWith(type)));
    if (!kind) throw new Error(`This model does not take ${file.name}.`);
    attachments.push({ name: file.name, [kind]: kind === "image" ? await dataUrl(file) : file });
    show();
  }
  $("prompt").focus();
}

export function setModel(model) {
  inputs = (model?.input_modalities ?? []).filter((kind) => kind in ACCEPTED);
  $("attach").hidden = !inputs.length;
  $("files").accept = inputs.flatMap((kind) => ACCEPTED[kind].map((type) => `${type}*`)).join();
  $("prompt").placeholder = { transcribe: "Attach a recording", complete: "Text to continue" }[model?.task] ?? "Message";
}

/** `send(message)` says whether it took the message. */
export function start(send) {
  submitOnEnter($("prompt"));
  $("prompt").oninput = show;
  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => attach($("files").files).finally(() => ($("files").value = ""));
  $("prompt").onpaste = ({ clipboardData }) => void (inputs.length && attach(clipboardData.files));
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  };
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    const content = $("prompt").value;
    if (!(content.trim() || attachments.length) || !send({ role: "user", content, attachments })) return;
    $("prompt").value = "";
    attachments = [];
    show();
  };
}
