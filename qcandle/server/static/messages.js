// The elements of one message.

import { button, copyButton, element, submitOnEnter } from "./dom.js";
import { MarkdownStream, render } from "./markdown.js";

const actions = (...children) => element("div", { className: "actions" }, ...children);

/** `resend(text)` replaces the message, and drops those after it. */
export function question(message, resend) {
  const article = element("article", { className: "user", ariaLabel: "You" });
  const editButton = button("Edit", edit, { className: "when-idle" });

  function show() {
    const files = message.attachments.map(({ name, image }) =>
      image ? element("img", { src: image, alt: name }) : element("div", { className: "chip" }, name),
    );
    const content = element("div", { className: "content", dir: "auto" }, message.content);
    article.replaceChildren(...files, content, actions(copyButton(() => message.content), editButton));
  }

  function cancel() {
    show();
    editButton.focus();
  }

  function edit() {
    const required = !message.attachments.length;
    const field = element("textarea", { value: message.content, rows: 3, required, ariaLabel: "Edited message" });
    const send = element("button", { className: "primary when-idle" }, "Send again");
    const form = element("form", {}, field, element("div", { className: "buttons" }, button("Cancel", cancel), send));
    form.onsubmit = (event) => {
      event.preventDefault();
      resend(field.value);
    };
    form.onkeydown = (event) => event.key === "Escape" && cancel();
    submitOnEnter(field);
    article.replaceChildren(form);
    field.focus();
  }

  show();
  return article;
}

export class Answer {
  constructor(message, retry, onchange) {
    Object.assign(this, { message, retry, onchange });
    this.summary = element("summary", {}, "Thinking…");
    this.reasoning = element("div", { className: "reasoning", dir: "auto" });
    this.fold = element("details", { hidden: true }, this.summary, this.reasoning);
    this.content = element("div", { className: "content waiting", dir: "auto" });
    this.element = element("article", { ariaLabel: "Answer", ariaBusy: "true" }, this.fold, this.content);
    this.markdown = new MarkdownStream(this.content, onchange);
  }

  #showReasoning(ended) {
    this.fold.hidden = !this.message.reasoning;
    this.reasoning.textContent = this.message.reasoning.trim();
    if (ended) this.summary.textContent = "Reasoning";
  }

  /** At most once a frame, however fast the tokens come. */
  update() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.#showReasoning(this.message.content);
      this.content.classList.toggle("waiting", !this.message.content);
      if (this.message.content) this.markdown.update(this.message.content);
      this.onchange();
    });
  }

  finish() {
    const { content, nodes, model, usage, speed, ending, error } = this.message;
    const facts = [model, usage && `${usage.completion_tokens} tokens`, speed > 0 && `${speed.toFixed(1)} tokens/s`, ending];
    cancelAnimationFrame(this.frame);
    this.#showReasoning(true);
    this.content.className = nodes ? "content" : "content plain";
    this.content.replaceChildren(...render(nodes ?? [content]));
    if (error) this.element.append(element("p", { className: "error", role: "alert" }, error));
    const retry = button("Retry", this.retry, { className: "when-idle" });
    const note = element("span", { className: "hint" }, facts.filter(Boolean).join(" · "));
    this.element.append(actions(content && copyButton(() => content), retry, note));
    this.element.ariaBusy = "false";
    return this.element;
  }
}
