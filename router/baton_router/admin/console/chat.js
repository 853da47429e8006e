// A conversation with the fleet, which shows who served each answer and how much of its prompt was reused.

import { fetchModel, streamChat } from "./router.js";
import { copyOf, duration, number, percent, write } from "./text.js";

const FOLLOW_PIXELS = 40; // a reader who has scrolled up by more is left in peace

const [turns, composer, message, maxTokens, send, stop, newChat] = [
  "#turns", "#composer", "#message", "#max-tokens", "#send", "#stop", "#new-chat",
].map((selector) => document.querySelector(selector));

let history = [];
let answering = null; // an AbortController, while an answer streams

export function startChat() {
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!answering) converse(history, message.value);
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  stop.addEventListener("click", () => answering.abort());
  newChat.addEventListener("click", () => {
    answering?.abort();
    history = [];
    turns.replaceChildren();
  });
}

async function converse(messages, content) {
  const question = { role: "user", content };
  const turn = turns.appendChild(copyOf("#turn"));
  write(turn, { ".question": content });
  turns.scrollTop = turns.scrollHeight;
  message.value = "";
  setAnswering(new AbortController());
  try {
    await answer([...messages, question], turn);
  } catch (error) {
    following(() => write(turn, answering.signal.aborted ? { ".timing": "Stopped" } : { ".problem": error.message }));
  }
  const said = turn.querySelector(".answer").textContent;
  if (said) messages.push(question, { role: "assistant", content: said });
  setAnswering(null);
}

async function answer(messages, turn) {
  const fields = { model: await fetchModel(), messages, max_tokens: maxTokens.valueAsNumber };
  const sent = performance.now();
  const { headers, chunks } = await streamChat(fields, answering.signal);
  const workers = new Set(["context", "generation"].map((role) => headers.get(`x-baton-${role}-worker`)));
  following(() => write(turn, { ".route": [...workers].join(" → ") }));
  let firstSeconds;
  for await (const { choices, usage } of chunks) {
    const seconds = (performance.now() - sent) / 1000;
    firstSeconds ??= seconds;
    following(() => {
      const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
      if (reasoning) turn.querySelector(".reasoning").append(reasoning);
      if (content) turn.querySelector(".answer").append(content);
      if (usage) write(turn, factsOf(usage, firstSeconds, seconds));
    });
  }
}

function factsOf(usage, firstSeconds, seconds) {
  const [reused, all] = [usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens];
  const tokens = number(usage.completion_tokens);
  return {
    ".reuse": `reused ${number(reused)} of ${number(all)} prompt tokens (${percent(reused / all)})`,
    ".timing": `first token in ${duration(firstSeconds)}, all ${tokens} in ${duration(seconds)}`,
  };
}

function following(change) {
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_PIXELS;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

function setAnswering(controller) {
  answering = controller;
  send.hidden = Boolean(controller);
  stop.hidden = !controller;
}
