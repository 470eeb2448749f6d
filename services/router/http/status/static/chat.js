// A small chat with the chosen model, through /v1/chat/completions.

import { duration, element, find, request } from "./common.js";

const [log, form, input, send, clear] = ["ol", "form", "input", "form button", ".quiet"].map((part) => find(`#chat ${part}`));
let [model, messages, running] = [null, [], null];

export function chatWith(name) {
  if (name !== model) reset();
  model = name;
}

function reset() {
  running?.abort();
  messages = [];
  log.replaceChildren();
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The reply was cut off.");
}

async function ask(content) {
  const [reasoning, answer, footer] = ["note", "answer", "note"].map((name) => element("span", name));
  const [history, question, began] = [messages, { role: "user", content }, performance.now()];
  const body = { model, messages: [...history, question], stream: true, stream_options: { include_usage: true } };
  log.append(element("li", "user", content), element("li", "", reasoning, answer, footer));
  [running, send.textContent, footer.textContent] = [new AbortController(), "Stop", "…"];
  try {
    const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const { error, choices, usage } of chunksOf(response)) {
      if (error) throw new Error(error.message);
      reasoning.textContent += choices[0]?.delta.reasoning_content ?? "";
      answer.textContent += choices[0]?.delta.content ?? "";
      if (usage) footer.textContent = `${usage.completion_tokens} tokens in ${duration((performance.now() - began) / 1000)}`;
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    footer.textContent = running.signal.aborted ? "Stopped" : error.message;
    footer.classList.toggle("failure", !running.signal.aborted);
  }
  if (answer.textContent) history.push(question, { role: "assistant", content: answer.textContent });
  [running, send.textContent, log.scrollTop] = [null, "Send", log.scrollHeight];
}

clear.onclick = reset;
form.onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if (input.value.trim()) ask(input.value);
  input.value = "";
};
