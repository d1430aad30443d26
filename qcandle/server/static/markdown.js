// Shows Markdown as it streams. The server parses it; a node is a string or [tag, attribute, ...children].

import { parseMarkdown } from "./api.js";
import { copyButton, element } from "./dom.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul li blockquote hr br em strong s code thead tbody tr th td".split(" "));
const OPEN_BLOCKS = 2; // later text can still change the last block, or join it to the one before

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const [tag, attribute, ...rest] = node;
  const children = rest.map(build);
  if (tag === "pre") {
    const title = element("div", {}, element("span", { className: "hint" }, attribute), copyButton(() => rest[0]));
    const code = element("pre", { tabIndex: 0 }, element("code", {}, ...children));
    return element("div", { className: "code" }, title, code);
  }
  if (tag === "a" && /^(https?|mailto):/i.test(attribute)) {
    return element("a", { href: attribute, title: attribute, target: "_blank", rel: "noreferrer" }, ...children);
  }
  if (tag === "ol") return element("ol", { start: attribute || 1 }, ...children);
  if (tag === "table") return element("div", { className: "table", tabIndex: 0 }, element("table", {}, ...children));
  return element(TAGS.has(tag) ? tag : "span", {}, ...children);
}

export const render = (nodes) => nodes.map(build);

/** Parses only the open blocks again as the text grows, and one request at a time. */
export class MarkdownStream {
  #closedBlocks = 0;
  #closedLines = 0;
  #text = "";
  #working = null;
  #ended = false;

  constructor(target, onchange) {
    Object.assign(this, { target, onchange });
  }

  update(text) {
    if (this.#ended) return;
    this.#text = text;
    this.#working ??= this.#catchUp().finally(() => (this.#working = null));
  }

  /** The nodes of the whole text, or null if it could not be parsed. */
  async finish(text) {
    this.#ended = true;
    await this.#working;
    return text ? parseMarkdown(text).then(({ nodes }) => nodes, () => null) : [];
  }

  async #catchUp() {
    for (let shown = null; shown !== this.#text && !this.#ended; ) {
      const start = performance.now();
      shown = this.#text;
      const open = shown.split(/\r\n?|\n/).slice(this.#closedLines).join("\n");
      const { nodes, lines } = await parseMarkdown(open).catch(() => ({ nodes: [open], lines: [0] }));
      while (this.target.childNodes.length > this.#closedBlocks) this.target.lastChild.remove();
      this.target.append(...render(nodes));
      if (nodes.length > OPEN_BLOCKS) {
        this.#closedBlocks += nodes.length - OPEN_BLOCKS;
        this.#closedLines += lines.at(-OPEN_BLOCKS);
      }
      this.onchange();
      await new Promise((resume) => setTimeout(resume, Math.min(60 + 4 * (performance.now() - start), 500)));
    }
  }
}
