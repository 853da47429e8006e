// How things get onto the page: as text, in a copy of a template.

export const copyOf = (template) => document.querySelector(template).content.firstElementChild.cloneNode(true);

/** Sets the text of `root`'s parts, by selector. Text that stays or only grows is left in place, so it can be selected. */
export function write(root, texts) {
  for (const [selector, text] of Object.entries(texts)) {
    const part = root.querySelector(selector);
    const shown = part.textContent;
    if (text === shown) continue;
    if (shown && text.startsWith(shown)) part.firstChild.appendData(text.slice(shown.length));
    else part.textContent = text;
  }
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const percent = (share) => `${number(100 * share)}%`;
export const duration = (seconds) => (seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`);
