// From the router's Prometheus counters to rates and quantiles.

const SAMPLE = /^(baton_\w+)(?:\{(.*)\})? (\S+)$/gm;

/** The counters that are plotted, each summed over its labels. */
export function parse(text, seconds) {
  const sums = {};
  const buckets = new Map(); // an upper bound in seconds, and how many first tokens came within it
  for (const [, name, labels, value] of text.matchAll(SAMPLE)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
    if (name === "baton_first_token_seconds_bucket") {
      const bound = Number(labels.match(/\ble="(.*?)"/)[1].replace("Inf", "Infinity"));
      buckets.set(bound, (buckets.get(bound) ?? 0) + Number(value));
    }
  }
  const tokens = (kind) => sums[`baton_${kind}_tokens_total`] ?? 0;
  return { seconds, buckets, prompt: tokens("prompt"), cached: tokens("cached"), output: tokens("output") };
}

/** What happened between two readings. A figure is NaN where nothing defines it. */
export function between(before, after) {
  const seconds = after.seconds - before.seconds;
  const grown = (kind) => after[kind] - before[kind];
  const buckets = [...after.buckets].map(([bound, count]) => [bound, count - (before.buckets.get(bound) ?? 0)]);
  return {
    outputRate: grown("output") / seconds,
    promptRate: grown("prompt") / seconds,
    computedRate: (grown("prompt") - grown("cached")) / seconds,
    hitRate: grown("cached") / grown("prompt"),
    median: quantile(buckets, 0.5),
    slow: quantile(buckets, 0.95),
  };
}

/** As Prometheus estimates it: evenly spread within a bucket, and never past the last finite bound. */
function quantile(buckets, share) {
  const rank = share * buckets.at(-1)?.[1];
  let [lower, below] = [0, 0];
  for (const [upper, count] of rank > 0 ? buckets : []) {
    if (count >= rank) return upper === Infinity ? lower : lower + ((upper - lower) * (rank - below)) / (count - below);
    [lower, below] = [upper, count];
  }
  return NaN;
}
