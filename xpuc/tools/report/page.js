"use strict";

const filter = document.getElementById("filter");
const rows = [...document.querySelectorAll("section:not(#variants) tbody tr")];
let texts;

// Cells and lines are joined by spaces, so that a word cannot match across two of them.
function textOf(row) {
  const parts = [];
  const walker = document.createTreeWalker(row, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) parts.push(walker.currentNode.data);
  return parts.join(" ").toLowerCase();
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  texts ??= rows.map(textOf);
  rows.forEach((row, index) => {
    row.hidden = !words.every((word) => texts[index].includes(word));
  });
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("matches").textContent = words.length ? `${shown} of ${rows.length} rows` : "";
}

// Not every browser unfolds what a link leads to, and none undoes the filter.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target?.hidden) {
    filter.value = "";
    applyFilter();
  }
  for (let each = target; each; each = each.parentElement) {
    if (each instanceof HTMLDetailsElement) each.open = true;
  }
}

filter.hidden = false;
filter.addEventListener("input", applyFilter);
document.addEventListener("click", (event) => reveal(event.target.closest("a")?.getAttribute("href") ?? ""));
reveal(location.hash);
