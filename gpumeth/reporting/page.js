"use strict";
// User-supplied text is inserted only as text nodes, never as HTML.
const MAX_VISIBLE_ROWS = 200, MAX_LEGEND_ENTRIES = 12, MISSING_COLOUR = "#d0d4d8";
const readJson = (container) => JSON.parse(container.querySelector("script").textContent);
const isMissing = (cell) => cell === null || cell === "";
const collator = new Intl.Collator("en", { numeric: true });
const compareValues = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));

function addChild(parent, tag, text = "", attributes = {}) {
  const child = document.createElementNS(parent.namespaceURI, tag);
  child.textContent = text;
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  return parent.appendChild(child);
}

for (const container of document.querySelectorAll(".table")) {
  const { names, columns, totalRows } = readJson(container);
  const rows = columns[0].map((_, row) => columns.map((column) => column[row]));
  const search = container.querySelector("input"), body = container.querySelector("tbody");
  const renderRows = () => {
    const words = search.value.toLowerCase().split(" ").filter(Boolean);
    const matches = rows.filter((row) =>
      words.every((w) => row.join(" ").toLowerCase().includes(w)));
    body.replaceChildren();
    for (const row of matches.slice(0, MAX_VISIBLE_ROWS)) {
      const rowElement = addChild(body, "tr");
      for (const cell of row) addChild(rowElement, "td", cell ?? "");
    }
    let note = `${body.rows.length} of ${matches.length} rows`;
    if (rows.length < totalRows) note += `, among the first ${rows.length} of ${totalRows}`;
    container.querySelector(".note").textContent = note;
  };
  names.forEach((name, index) => {
    const header = addChild(container.querySelector("thead tr"), "th");
    addChild(header, "button", name).onclick = () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const sibling of header.parentNode.children) sibling.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort(({ [index]: a }, { [index]: b }) =>
        isMissing(a) || isMissing(b) ? isMissing(a) - isMissing(b) : sign * compareValues(a, b));
      renderRows();
    };
  });
  search.oninput = renderRows;
  renderRows();
}

function createPalette(values) {
  const levels = [...new Set(values.filter((value) => !isMissing(value)))].sort(compareValues);
  if (typeof levels[0] === "number" && levels.length > MAX_LEGEND_ENTRIES) {
    const low = levels[0], range = levels.at(-1) - low;
    const getColour = (value) => `hsl(${260 - (215 * (value - low)) / range} 65% 45%)`;
    return [getColour, [low, levels[levels.length >> 1], levels.at(-1)]];
  }
  const levelIndices = new Map(levels.map((level, index) => [level, index]));
  return [(value) => `hsl(${210 + 137.5 * levelIndices.get(value)} 60% 45%)`, levels];
}

const scatter = document.getElementById("scatter");
if (scatter) {
  const { ids, varianceRatios, scores, colours } = readJson(scatter);
  const [xSelect, ySelect, colourSelect] = scatter.querySelectorAll("select");
  const svg = scatter.querySelector("svg"), legend = document.getElementById("legend");
  const labels = varianceRatios.map((ratio, n) => `pc${n + 1} (${(100 * ratio).toFixed(1)}%)`);
  for (const select of [xSelect, ySelect]) {
    for (const label of labels) addChild(select, "option", label);
  }
  for (const [name] of colours) addChild(colourSelect, "option", name);
  ySelect.selectedIndex = 1;
  const rescale = (values, from, to) => {
    const low = Math.min(...values), range = Math.max(...values) - low || 1;
    return values.map((value) => from + ((to - from) * (value - low)) / range);
  };
  const renderScatter = () => {
    const x = rescale(scores[xSelect.selectedIndex], 50, 985);
    const y = rescale(scores[ySelect.selectedIndex], 435, 15);
    const values = colours[colourSelect.selectedIndex]?.[1] ?? ids.map(() => "");
    const [getColour, levels] = createPalette(values);
    svg.replaceChildren();
    addChild(svg, "path", "", { d: "M35 5V450H995", fill: "none", stroke: "#55626f" });
    addChild(svg, "text", xSelect.value, { x: 515, y: 473, "text-anchor": "middle" });
    const transform = "translate(22 225) rotate(-90)";
    addChild(svg, "text", ySelect.value, { transform, "text-anchor": "middle" });
    ids.forEach((id, n) => {
      const fill = isMissing(values[n]) ? MISSING_COLOUR : getColour(values[n]);
      const r = ids.length > 300 ? 3 : 6;
      const dot = addChild(svg, "circle", "", { cx: x[n], cy: y[n], r, fill });
      addChild(dot, "title", `${id}: ${values[n] ?? ""}`);
    });
    legend.replaceChildren();
    for (const level of levels.slice(0, MAX_LEGEND_ENTRIES)) {
      const item = addChild(legend, "span");
      addChild(item, "i").style.background = getColour(level);
      item.append(level);
      legend.append(" ");
    }
    const hiddenCount = levels.length - MAX_LEGEND_ENTRIES;
    if (hiddenCount > 0) addChild(legend, "span", `and ${hiddenCount} more`);
  };
  scatter.onchange = renderScatter;
  renderScatter();
}
