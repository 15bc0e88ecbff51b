// Elements are built here and never parsed from strings, so text stays text.

export const byId = (id) => document.getElementById(id);

export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function fill(element, attributes, children) {
  set(element, attributes);
  element.append(...children);
  return element;
}

/** Fill a list with headline figures, each given as [title, figure, remark]. */
export function showTiles(list, tiles) {
  list.replaceChildren(
    ...tiles.map(([title, figure, remark]) =>
      html("div", {}, html("dt", {}, title), html("dd", { class: "figure" }, figure),
        html("dd", { class: "muted" }, remark)),
    ),
  );
}
