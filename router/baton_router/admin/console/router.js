// Asks the router. A key lives in its field and nowhere else. Paths are relative, so a proxy may add a prefix.

export const apiKey = document.querySelector("#api-key");
const adminKey = document.querySelector("#admin-key");

const TIMEOUT_MS = 5000;
const NOT_IN_A_KEY = /[^ -~]/u;

/** Throws an error in the page's words, in place of the browser's own. */
const fail = (message) => () => {
  throw new Error(message);
};
const noAnswer = fail("The router does not answer.");
const cutOff = fail("The answer was cut off.");

/** The response, or an error that says what to do. `fields` hold the keys that may open the route. */
async function ask(path, fields, options) {
  const headers = { "Content-Type": "application/json" };
  for (const field of fields) {
    const key = field.value.trim();
    if (!key || NOT_IN_A_KEY.test(key)) continue;
    // The router looks at both headers, so a wrong key in one field does not hide a right one in the other.
    if (field === adminKey) headers["x-api-key"] = key;
    else headers.Authorization = `Bearer ${key}`;
  }
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(noAnswer);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const hasSentKey = headers["x-api-key"] || headers.Authorization;
  if (response.status === 401 || (response.status === 403 && hasSentKey)) {
    // This code means that a tenant's key would do.
    if (error?.code === "invalid_api_key") throw new Error(problemOf(apiKey));
    if (error && fields.includes(adminKey)) throw new Error(`${problemOf(adminKey)} ${error.message}`);
  }
  throw new Error(error?.message ?? `The router answered ${response.status}.`);
}

function problemOf(field) {
  const [name, key] = [`“${field.labels[0].textContent.trim()}” field`, field.value.trim()];
  const [stray] = key.match(NOT_IN_A_KEY) ?? [];
  if (stray) return `The ${name} has ${stray}, which is not a plain ASCII character.`;
  return key ? `The router refused the ${name}.` : `The ${name} is empty.`;
}

async function get(path, fields, signals = []) {
  const response = await ask(path, fields, { signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), ...signals]) });
  return response.text().catch(noAnswer);
}

export const fetchModel = async (...signals) => JSON.parse(await get("v1/models", [apiKey], signals)).data[0].id;
export const fetchWorkers = async () => JSON.parse(await get("admin/fleet", [adminKey])).workers;
export const fetchMetrics = () => get("metrics", [adminKey, apiKey]);

/** The reply's headers, and its chunks as they come. */
export async function streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await ask("v1/chat/completions", [apiKey], { method: "POST", body, signal });
  return { headers: response.headers, chunks: chunksOf(response) };
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(cutOff);
    if (done) cutOff();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
