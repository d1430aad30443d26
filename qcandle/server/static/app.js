// The page's state, and what each control does to it.

import { listModels } from "./api.js";
import * as composer from "./composer.js";
import { chatMessages, create, respond, title } from "./conversation.js";
import { $, ask, button, element } from "./dom.js";
import { Answer, question } from "./messages.js";
import * as store from "./store.js";

const USABLE = ["chat", "complete", "transcribe"];
const STATES = { ready: "Ready", loading: "Loading…", unloaded: "Loads on first use" };

let models = [];
let conversations = [];
let current = null;
let running = null; // the AbortController of the answer that is being written
let following = true; // the end of the conversation stays in view

const currentModel = () => models.find((model) => model.id === current.model);

function showModels() {
  const usable = models.filter((model) => USABLE.includes(model.task));
  if (!currentModel() && usable.length) {
    current.model = (usable.find((each) => each.loaded) ?? usable.find((each) => each.task === "chat") ?? usable[0]).id;
  }
  $("model").replaceChildren(...usable.map(({ id }) => new Option(id, id, false, id === current.model)));
  const model = currentModel();
  const state = model?.loaded ? "ready" : running ? "loading" : "unloaded";
  $("model-state").dataset.state = state;
  $("model-state").textContent = model ? STATES[state] : "No model";
  $("welcome-note").textContent = model
    ? `${model.id} runs on this server.`
    : "This server has no model to chat with. Get one with qcandle pull.";
  composer.setModel(model);
  const used = current.messages.findLast((message) => message.usage)?.usage.total_tokens ?? 0;
  const context = model?.max_model_len;
  Object.assign($("context-meter"), { hidden: !(used && context), max: context ?? 1, value: used });
  $("context-text").textContent = used && context ? `${used.toLocaleString()} of ${context.toLocaleString()} tokens of context` : "";
}

async function refreshModels() {
  models = await listModels();
  showModels();
}

function showList() {
  conversations.sort((a, b) => b.updated - a.updated);
  const items = conversations.map((each) => {
    const name = button(title(each), () => open(each), { className: "title", ariaCurrent: each === current ? "true" : null });
    return element("li", {}, name, button("✕", () => remove(each), { className: "delete", ariaLabel: `Delete ${title(each)}` }));
  });
  $("conversations").replaceChildren(...items);
}

function showControls() {
  for (const control of document.querySelectorAll(".when-idle, #model")) control.disabled = Boolean(running);
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  $("export").disabled = !current.messages.length;
  $("welcome").hidden = current.messages.length > 0;
}

function follow() {
  if (following) $("scroller").scrollTop = $("scroller").scrollHeight;
}

function showMessages() {
  const articles = current.messages.map((message, index) =>
    message.role === "user"
      ? question(message, (content) => answer(index, { ...message, content }))
      : new Answer(message, () => answer(index)).finish(),
  );
  $("messages").replaceChildren(...articles);
  following = true;
  follow();
}

function open(conversation) {
  running?.abort();
  running = null;
  current = conversation ?? create(localStorage.model, JSON.parse(localStorage.settings ?? "{}"));
  sessionStorage.conversation = current.id;
  $("menu").ariaExpanded = "false";
  for (const show of [showList, showMessages, showModels, showControls]) show();
  $("prompt").focus();
}

function keep(conversation) {
  if (!conversations.includes(conversation)) return; // it is empty, or was deleted
  conversation.updated = Date.now();
  showList();
  return store.save(conversation);
}

async function remove(conversation) {
  if (!confirm(`Delete “${title(conversation)}”?`)) return;
  conversations = conversations.filter((each) => each !== conversation);
  if (conversation === current) open();
  showList();
  await store.remove(conversation);
}

/** Keeps the first `count` messages, adds `message` if there is one, and gets an answer. */
async function answer(count, message) {
  const [conversation, model] = [current, currentModel()];
  if (running || !model) return;
  const controller = (running = new AbortController());
  const reply = { role: "assistant", content: "", reasoning: "", model: model.id };
  conversation.messages.splice(count, Infinity, ...(message ? [message] : []));
  showMessages();
  const position = conversation.messages.push(reply) - 1;
  const view = new Answer(reply, () => answer(position), follow);
  if (!conversations.includes(conversation)) conversations.push(conversation);
  $("messages").append(view.element);
  $("notice").hidden = true;
  $("announcer").textContent = "";
  for (const update of [showModels, showControls, follow]) update();
  $("prompt").focus();
  keep(conversation);
  try {
    await respond(conversation, model, reply, controller.signal, () => {
      if (!model.loaded) {
        model.loaded = true;
        showModels();
      }
      view.update();
    });
  } catch (error) {
    Object.assign(reply, controller.signal.aborted ? { ending: "stopped" } : { error: error.message });
  }
  reply.nodes = model.task === "chat" ? await view.markdown.finish(reply.content) : null;
  view.finish();
  if (running === controller) {
    running = null;
    $("announcer").textContent = reply.content;
    for (const update of [showModels, showControls, follow]) update();
  }
  await keep(conversation);
  if (!reply.error) await refreshModels();
}

function download() {
  const file = new Blob([JSON.stringify(chatMessages(current), null, 2)], { type: "application/json" });
  const href = URL.createObjectURL(file);
  element("a", { href, download: `${title(current).slice(0, 40).trim()}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function editSettings() {
  const settings = await ask($("settings"), current.settings);
  if (!settings) return;
  localStorage.settings = JSON.stringify((current.settings = settings));
  await keep(current);
}

$("new").onclick = () => open();
$("export").onclick = download;
$("open-settings").onclick = editSettings;
$("settings").querySelector(".cancel").onclick = () => $("settings").close();
$("stop").onclick = () => running?.abort();
$("shade").onclick = () => ($("menu").ariaExpanded = "false");
$("menu").onclick = () => {
  $("menu").ariaExpanded = "true";
  $("new").focus();
};
$("model").onchange = () => {
  localStorage.model = current.model = $("model").value;
  showModels();
};
$("scroller").onscroll = ({ target }) => (following = target.scrollHeight - target.scrollTop - target.clientHeight < 40);
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && $("menu").ariaExpanded === "true") {
    $("menu").ariaExpanded = "false";
    $("menu").focus();
  } else if (event.key === "Escape" && !document.querySelector("dialog[open]")) {
    running?.abort();
  } else if (event.code === "KeyO" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    open();
  }
});
addEventListener("unhandledrejection", (event) => {
  Object.assign($("notice"), { hidden: false, textContent: event.reason.message });
  if (event.reason.constructor === Error) event.preventDefault(); // a message for the user, and no fault of the page
});
addEventListener("pagehide", () => running && keep(current));

composer.start((message) => {
  if (running) return false;
  if (!currentModel()) return void refreshModels();
  answer(current.messages.length, message);
  return true;
});
try {
  conversations = await store.loadAll();
} finally {
  open(conversations.find((each) => each.id === sessionStorage.conversation));
  refreshModels();
}
