// Displays the images and text that Python computed. All text is inserted as text, never as HTML.

function createElement(tag, name, ...children) {
  const element = document.createElement(tag);
  element.className = name && `cpcore-${name}`;
  element.append(...children);
  return element;
}

function createList(name, title, lines) {
  if (!lines.length) return "";
  const items = lines.map((line) => createElement("li", "", line));
  return createElement("div", name, createElement("b", "", title), createElement("ul", "", ...items));
}

function createPanel(model) {
  const image = createElement("img", "map");
  image.draggable = false;
  image.onclick = image.ondblclick = ({ type, clientX, clientY }) => {
    const { left, top, width, height } = image.getBoundingClientRect();
    model.send({ event: type, x: (clientX - left) / width, y: (clientY - top) / height });
  };
  const frame = createElement("div", "frame", image, createElement("div", "labels"));
  return createElement("div", "panel", createElement("div", "caption"), frame);
}

function createLabel([text, color, kind, x, y, alignment]) {
  const label = createElement("span", `${kind}-label`, text);
  const translate = `${-100 * alignment}% ${kind === "name" ? "-110%" : "1px"}`;
  Object.assign(label.style, { color, left: `${100 * x}%`, top: `${100 * y}%`, translate });
  return label;
}

function createLegendEntry([text, color, style]) {
  const symbol = createElement("span", `symbol-${style}`, style === "text" ? text : "");
  symbol.style.color = color;
  return createElement("span", "", symbol, style === "text" ? "" : text);
}

function updatePanel(element, panel) {
  const [caption, frame] = element.children;
  const [image, labels] = frame.children;
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(new Blob([panel.png], { type: "image/png" }));
  image.alt = `The grid as ${panel.title} fuses it, from above`;
  const scores = Object.entries(panel.scores).map(([name, value]) =>
    createElement("span", "score", `${name} `, createElement("b", "", value)),
  );
  caption.replaceChildren(createElement("b", "title", panel.title), ...scores);
  labels.replaceChildren(...panel.labels.map(createLabel));
}

function createDetails(panels) {
  const flags = panels.map(({ title, flags }) => createList("flags", `Flags: ${title}`, flags));
  const explanations = panels.map(({ title, explanation: [summary, ...lines] }) =>
    summary ? createList("explanation", `${title}: ${summary}`, lines.length ? lines : ["–"]) : "",
  );
  const hint = createElement("div", "hint", "Click a cell to read why it has its value.");
  return [...flags, ...(explanations[0] ? explanations : [hint])];
}

// Otherwise JupyterLab takes a menu's keys as commands: arrows leave the cell, and "x" cuts it.
function suppressShortcuts({ target }) {
  if (target.matches(".cpcore-explorer select")) target.dataset.lmSuppressShortcuts = "true";
}

function render({ model, el }) {
  const [panels, legend, notices, details] = ["panels", "legend", "notices", "details"].map((name) =>
    createElement("div", name),
  );
  const notes = createElement("div", "notes", notices, details);
  const layout = createElement("div", "layout", panels, legend, notes);
  const alert = createElement("details", "error");
  alert.setAttribute("role", "alert");
  legend.onclick = () => model.send({ event: "clear" });
  const style = `.${model.get("snapshot_class")} { display: none !important }`;
  el.append(createElement("style", "", style), alert, createElement("div", "container", layout));

  const renderers = {
    panels(values) {
      while (panels.children.length > values.length) panels.lastChild.remove();
      while (panels.children.length < values.length) panels.append(createPanel(model));
      layout.style.setProperty("--panel-count", values.length);
      values.forEach((panel, index) => updatePanel(panels.children[index], panel));
      details.replaceChildren(...createDetails(values));
    },
    legend: (entries) => legend.replaceChildren(...entries.map(createLegendEntry)),
    notices: (lines) => notices.replaceChildren(...lines.map((l) => createElement("div", "notice", l))),
    error(text) {
      const [summary, ...traceback] = text.split("\n");
      alert.replaceChildren(
        createElement("summary", "", summary),
        createElement("pre", "", traceback.join("\n")),
      );
      alert.hidden = !summary;
      layout.classList.toggle("cpcore-stale", Boolean(summary));
    },
  };
  for (const [name, renderer] of Object.entries(renderers)) {
    model.on(`change:${name}`, () => renderer(model.get(name)));
    renderer(model.get(name));
  }
  return () => model.send({ event: "remove" });
}

document.addEventListener("focusin", suppressShortcuts);

export default { render };
