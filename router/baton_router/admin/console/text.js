// How things get onto the page: as text, in a copy of a template.

export const copyOf = (template) => document.querySelector(template).content.firstElementChild.cloneNode(true);

/** Sets the text of `root`'s parts, by selector. Text that is unchanged is left alone, so it can be selected. */
export function write(root, texts) {
  for (const [selector, text] of Object.entries(texts)) {
    const part = root.querySelector(selector);
    if (part.textContent !== text) part.textContent = text;
  }
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const percent = (share) => `${number(100 * share)}%`;
export const duration = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`);
