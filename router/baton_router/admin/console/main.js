// Keeps the page up to date. What cannot be refreshed is taken off the page.

import { noteFleet, startChat } from "./chat.js";
import { plotMetrics } from "./plots.js";
import { apiKey, fetchMetrics, fetchModel, fetchWorkers } from "./router.js";
import { write } from "./text.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;
const MODEL_MS = 30_000; // The router logs and counts each request for the name, so those are kept rare.

let modelAsked = 0; // when the name was last asked for

/** Repeats `refresh` for ever, and shows under `selector` why it last failed. */
async function poll(refresh, selector, lastProblem = "") {
  const problem = await refresh().then(() => "", (error) => error.message);
  write(document, { [selector]: problem });
  // A problem that comes or goes may be a router that has stopped, or another one that has started.
  if (problem !== lastProblem || Date.now() - modelAsked > MODEL_MS) showModel();
  setTimeout(poll, POLL_MS, refresh, selector, problem);
}

async function refreshPlots() {
  let text = null;
  try {
    text = await fetchMetrics();
  } finally {
    plotMetrics(text);
  }
}

async function refreshWorkers() {
  let workers = [];
  try {
    workers = await fetchWorkers();
    noteFleet(workers);
  } finally {
    showWorkers(workers);
  }
  if (!workers.length) throw new Error("No worker is in reach.");
}

async function showModel() {
  const asked = (modelAsked = Date.now());
  const name = await fetchModel().catch(() => "");
  if (asked === modelAsked) write(document, { "#model": name });
}

poll(refreshPlots, "#metrics-problem");
poll(refreshWorkers, "#workers-problem");
apiKey.addEventListener("change", showModel);
startChat();
