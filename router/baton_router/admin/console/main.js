// Keeps the page up to date.

import { startChat } from "./chat.js";
import { plotMetrics } from "./plots.js";
import { apiKey, fetchMetrics, fetchModel, fetchWorkers } from "./router.js";
import { write } from "./text.js";
import { showWorkers } from "./workers.js";

const POLL_MS = 1000;

/** Repeats `refresh` for ever, and shows under `selector` why it last failed. */
async function poll(refresh, selector) {
  const problem = await refresh().then(() => "", (error) => error.message);
  write(document, { [selector]: problem });
  setTimeout(poll, POLL_MS, refresh, selector);
}

async function refreshWorkers() {
  let workers = [];
  try {
    workers = await fetchWorkers();
  } finally {
    showWorkers(workers);
  }
  if (!workers.length) throw new Error("No worker is in reach.");
}

async function showModel() {
  write(document, { "#model": await fetchModel().catch(() => "") });
}

poll(async () => plotMetrics(await fetchMetrics()), "#metrics-problem");
poll(refreshWorkers, "#workers-problem");
apiKey.addEventListener("change", showModel);
showModel();
startChat();
