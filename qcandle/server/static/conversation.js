// A conversation, and the requests that continue it.
//
// A user's message is {role, content, attachments: [{name, image: data URL} or {name, audio: File}]}. An answer is
// {role, content, reasoning, nodes, model, usage, speed, ending, error}.

import { stream, transcribe } from "./api.js";

export const create = (model, settings) => ({ id: `${Date.now()}-${Math.random()}`, model, settings, messages: [] });

export const title = ({ messages: [first] }) => first?.content.slice(0, 80) || first?.attachments[0]?.name || "Untitled";

/** In OpenAI's form, which `qcandle chat` also loads. */
export function chatMessages({ settings, messages }) {
  const turns = messages.map(({ role, content, reasoning, attachments = [] }) => {
    const images = attachments.filter((each) => each.image).map((each) => ({ type: "image_url", image_url: { url: each.image } }));
    const parts = images.length ? [...images, { type: "text", text: content }] : content;
    return { role, content: parts, ...(reasoning && { reasoning_content: reasoning }) };
  });
  return settings.system ? [{ role: "system", content: settings.system }, ...turns] : turns;
}

function sampling({ system, reasoning_effort, ...numbers }) {
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
}

/** Fills in `answer`, which is the conversation's last message, and calls `onchange` after each piece. */
export async function respond(conversation, model, answer, signal, onchange) {
  const { settings } = conversation;
  const messages = conversation.messages.slice(0, -1);
  if (model.task === "transcribe") {
    const files = messages.at(-1).attachments.filter((each) => each.audio);
    if (!files.length) throw new Error("This model transcribes speech. Attach a recording.");
    for (const { audio } of files) {
      answer.content = `${answer.content}\n\n${await transcribe(model.id, audio, signal)}`.trim();
      onchange();
    }
    return;
  }
  const [path, input] =
    model.task === "complete"
      ? ["v1/completions", { prompt: messages.at(-1).content, max_tokens: 256 }]
      : ["v1/chat/completions", { messages: chatMessages({ settings, messages }), reasoning_effort: settings.reasoning_effort || undefined }];
  for await (const { choices: [choice], usage, timings } of stream(path, { model: model.id, ...input, ...sampling(settings) }, signal)) {
    answer.content += choice?.delta?.content ?? choice?.text ?? "";
    answer.reasoning += choice?.delta?.reasoning_content ?? "";
    if (choice?.finish_reason === "length") answer.ending = "reached the limit";
    if (usage) Object.assign(answer, { usage, speed: timings.predicted_per_second });
    onchange();
  }
}
