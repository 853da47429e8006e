// Each worker's state, weights, load and cache.

import { copyOf, number, percent, write } from "./text.js";

const list = document.querySelector("#workers");

export function showWorkers(workers) {
  while (list.children.length > workers.length) list.lastChild.remove();
  workers.forEach((worker, index) => show(worker, list.children[index] ?? list.appendChild(copyOf("#worker"))));
}

function show({ name, role, state: ownState, weights, excluded, running, waiting, blocks }, row) {
  const state = excluded ? "unused" : ownState;
  const share = (count) => count / (blocks.total || 1);
  write(row, {
    ".name": name,
    ".weights": weights ? `weights ${weights}` : "",
    ".state": state,
    ".excluded": excluded ? `It gets no traffic. ${excluded}` : "",
    ".load": `${number(running)} running, ${number(waiting)} waiting`,
    ".fill": `${percent(share(blocks.active + blocks.cached))} of ${number(blocks.total)} blocks`,
  });
  row.querySelector(".name").dataset.role = name.includes(role) ? "" : role;
  row.querySelector(".state").className = `state ${state}`;
  for (const kind of ["active", "cached"]) row.querySelector(`.${kind}`).style.width = `${100 * share(blocks[kind])}%`;
}
