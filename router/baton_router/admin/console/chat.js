// A conversation with the fleet.

import { fetchModel, streamChat } from "./router.js";
import { write } from "./text.js";
import { Turn } from "./turn.js";

const [turns, composer, message, maxTokens, button, newChat] = [
  "#turns", "#composer", "#message", "#max-tokens", "#send-or-stop", "#new-chat",
].map((selector) => document.querySelector(selector));

let history = [];
let answering = null; // the turn and its AbortController, while an answer is awaited or streams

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
  // Send and Stop are one button, so that it keeps the focus.
  button.addEventListener("click", (event) => {
    if (event.detail > 1) return; // The second click of a double click would undo the first.
    if (answering) answering.controller.abort();
    else composer.requestSubmit();
  });
  newChat.addEventListener("click", () => {
    answering?.controller.abort();
    history = [];
    turns.replaceChildren();
    showProblem("");
  });
}

export const noteFleet = (workers) => answering?.turn.noteFleet(workers);

async function converse(messages, content) {
  const question = { role: "user", content };
  const limit = maxTokens.valueAsNumber;
  const [turn, controller] = [new Turn(content, limit), new AbortController()];
  const { signal } = controller;
  message.value = "";
  showProblem("");
  setAnswering({ turn, controller });
  try {
    const fields = { model: await fetchModel(signal), messages: [...messages, question], max_tokens: limit };
    const { headers, chunks } = await streamChat(fields, signal);
    turn.noteHeaders(headers);
    for await (const chunk of chunks) turn.noteChunk(chunk);
    turn.end();
  } catch (error) {
    if (!turn.reasoning && !turn.answer) {
      turn.remove();
      if (messages === history) takeBack(content, signal.aborted ? "" : error.message);
      return;
    }
    turn.end(signal.aborted ? { ".timing": "Stopped" } : { ".problem": error.message });
  } finally {
    setAnswering(null);
  }
  messages.push(question, { role: "assistant", content: turn.answer });
}

/** Returns a message that got no answer to the box, ahead of whatever has been typed there since. */
function takeBack(content, problem) {
  message.value = [content, message.value].filter(Boolean).join("\n");
  showProblem(problem);
}

function showProblem(problem) {
  write(document, { "#chat-problem": problem });
}

function setAnswering(value) {
  answering = value;
  button.textContent = answering ? "Stop" : "Send";
  button.classList.toggle("primary", !answering);
}
