// The server's routes, and the API key that they may need.

import { $, ask } from "./dom.js";

let asking = null;

async function askForKey() {
  $("key-note").textContent = localStorage.apiKey ? "That key was refused." : "It is kept in this browser.";
  const answer = await ask($("key"));
  if (!answer) throw new Error("This server needs an API key.");
  localStorage.apiKey = answer.key.trim();
}

async function request(path, body, signal) {
  for (;;) {
    const headers = localStorage.apiKey ? { Authorization: `Bearer ${localStorage.apiKey}` } : {};
    const json = body?.constructor === Object;
    if (json) headers["Content-Type"] = "application/json";
    const options = { method: body === undefined ? "GET" : "POST", headers, body: json ? JSON.stringify(body) : body, signal };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server does not answer. Is qcandle serve still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const failure = await response.json().catch(() => null);
      throw new Error(failure?.error?.message ?? `The server answered ${response.status}.`);
    }
    await (asking ??= askForKey().finally(() => (asking = null)));
  }
}

export const listModels = async () => (await (await request("v1/models")).json()).data;

export const parseMarkdown = async (text) => (await request("page/markdown", text)).json();

export async function transcribe(model, file, signal) {
  const form = new FormData();
  form.set("model", model);
  form.set("file", file);
  return (await (await request("v1/audio/transcriptions", form, signal)).json()).text;
}

/** The chunks of a streamed answer. */
export async function* stream(path, body, signal) {
  const response = await request(path, { ...body, stream: true, stream_options: { include_usage: true } }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
