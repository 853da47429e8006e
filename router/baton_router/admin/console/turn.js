// One question and its answer, with who served it and how much of its prompt was reused.

import { copyOf, duration, number, percent, write } from "./text.js";

const FOLLOW_PIXELS = 40; // a reader who has scrolled up by more is left in peace
const PAINT_MS = 50;
const PAINT_SHARE = 0.2; // of the page's time, however long the answer has grown

const turns = document.querySelector("#turns");

/** Chunks are only noted as they come. A timer paints them, since a layout takes far longer than a token. */
export class Turn {
  reasoning = "";
  answer = "";
  #article = turns.appendChild(copyOf("#turn"));
  #facts = {}; // text, by selector
  #workers = new Map(); // for each name, whether that worker is gone
  #sent = performance.now();
  #firstSeconds;
  #finishReason;
  #maxTokens;
  #timer;

  constructor(question, maxTokens) {
    this.#maxTokens = maxTokens;
    this.#article.ariaBusy = "true"; // so that a screen reader reads the answer once
    write(this.#article, { ".question": question });
    turns.scrollTop = turns.scrollHeight;
    this.#keepPainting();
  }

  noteHeaders(headers) {
    for (const role of ["context", "generation"]) {
      const name = headers.get(`x-baton-${role}-worker`);
      if (name) this.#workers.set(name, false);
    }
  }

  /** The headers name the first workers only. If one of them is lost, the router moves the request without a word. */
  noteFleet(workers) {
    for (const name of this.#workers.keys()) this.#workers.set(name, !workers.some((worker) => worker.name === name));
  }

  noteChunk({ choices: [choice], usage }) {
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.answer += choice?.delta.content ?? "";
    this.#finishReason ??= choice?.finish_reason;
    if (this.reasoning || this.answer || usage) this.#firstSeconds ??= this.#seconds();
    if (usage) this.#noteUsage(usage);
  }

  end(facts = {}) {
    clearTimeout(this.#timer);
    this.#facts = { ".timing": "", ...this.#facts, ...facts };
    this.#paint();
    this.#article.ariaBusy = "false";
  }

  remove() {
    this.end();
    this.#article.remove();
  }

  #noteUsage({ prompt_tokens: all, prompt_tokens_details: { cached_tokens: reused }, completion_tokens: tokens }) {
    const limit = tokens < this.#maxTokens ? "the model's context length" : "“Max tokens”";
    this.#facts = {
      ".reuse": `reused ${number(reused)} of ${number(all)} prompt tokens (${percent(reused / all)})`,
      ".limit": this.#finishReason === "length" ? `cut off by ${limit}` : "",
      ".timing": `first token in ${duration(this.#firstSeconds)}, all ${number(tokens)} in ${duration(this.#seconds())}`,
    };
  }

  #keepPainting() {
    const started = performance.now();
    this.#paint();
    this.#timer = setTimeout(() => this.#keepPainting(), Math.max(PAINT_MS, (performance.now() - started) / PAINT_SHARE));
  }

  #paint() {
    const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_PIXELS;
    const route = [...this.#workers].map(([name, isGone]) => (isGone ? `${name} (gone)` : name)).join(" → ");
    const wait = this.#firstSeconds === undefined ? `Waiting for the first token: ${Math.floor(this.#seconds())} s` : "";
    const texts = { ".reasoning": this.reasoning, ".answer": this.answer };
    write(this.#article, { ...texts, ".route": route && `began on ${route}`, ".timing": wait, ...this.#facts });
    const end = turns.scrollHeight; // Reading this lays the page out now, where the time for it is measured.
    if (isAtEnd) turns.scrollTop = end;
  }

  #seconds() {
    return (performance.now() - this.#sent) / 1000;
  }
}
