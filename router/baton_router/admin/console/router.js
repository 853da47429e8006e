// Asks the router. A key lives in its field and nowhere else. Paths are relative, so a proxy may add a prefix.

export const apiKey = document.querySelector("#api-key");
export const adminKey = document.querySelector("#admin-key");

const TIMEOUT_MS = 5000;

/** The response, or an error in the router's own words. */
async function ask(path, key, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (key.trim()) headers.set("Authorization", `Bearer ${key.trim()}`);
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The router does not answer.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The router answered ${response.status}.`);
}

const get = (path, key) => ask(path, key, { signal: AbortSignal.timeout(TIMEOUT_MS) });

export const fetchModel = async () => (await (await get("v1/models", apiKey.value)).json()).data[0].id;
export const fetchWorkers = async () => (await (await get("admin/fleet", adminKey.value)).json()).workers;
export const fetchMetrics = async () => (await get("metrics", adminKey.value || apiKey.value)).text();

/** The reply's headers, and its chunks as they come. */
export async function streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await ask("v1/chat/completions", apiKey.value, { method: "POST", body, signal });
  return { headers: response.headers, chunks: chunksOf(response) };
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The answer was cut off.");
}
