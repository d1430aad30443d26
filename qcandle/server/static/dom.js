// Builds elements. Strings always become text nodes, so nothing on this page is parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function copyButton(text) {
  const node = button("Copy", async () => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else { // plain HTTP from another machine has no clipboard API
      const field = document.body.appendChild(element("textarea", { className: "offscreen", value: text() }));
      field.select();
      document.execCommand("copy");
      field.remove();
      node.focus();
    }
    node.textContent = "Copied";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}

/** Shows a dialog. Gives its form's values, or null if it was dismissed. */
export function ask(dialog, values = {}) {
  const form = dialog.querySelector("form");
  for (const field of form.elements) if (field.name) field.value = values[field.name] ?? "";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? Object.fromEntries(new FormData(form)) : null);
  });
}

/** Enter submits and Shift+Enter starts a line. A touch keyboard has no Shift+Enter, so there Enter starts one. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(hover: none) and (pointer: coarse)").matches) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}
