// Elements are built from nodes and text, never from markup, so a name can only ever be text.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `h("a.button", { href, onclick }, "Label")`. The attributes are optional; falsy children drop. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
  return element;
}

/** As `fill`, but the focus goes to the new element with the same `data-key`, or else near it. */
export function refill(element, ...children) {
  const focused = element.contains(document.activeElement) && document.activeElement;
  fill(element, children);
  if (!focused) return;
  const twin = element.querySelector(`[data-key="${CSS.escape(focused.dataset.key)}"]`);
  (twin ?? element.querySelector("[tabindex]"))?.focus({ preventScroll: true });
}

let lastId = 0;
export const uniqueId = () => `id${++lastId}`;

const CIRCLE = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";
const ICONS = {
  good: `${CIRCLE}M8 12.5l2.8 2.8L16 9.5`,
  warn: "M12 4l9 16H3zM12 10.5v4M12 17.2v.1",
  bad: `${CIRCLE}M9 9l6 6M15 9l-6 6`,
  info: `${CIRCLE}M12 11v5.5M12 7.8v.1`,
  upload: "M12 16V4M7 9l5-5l5 5M4 16v4h16v-4",
  download: "M12 4v12M7 11l5 5l5-5M4 16v4h16v-4",
  file: "M6 3h8l5 5v13H6zM14 3v5h5",
  again: "M19.5 13a7.5 7.5 0 1 1-2.2-6.3L20 9.5M20 4v5.5h-5.5",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13M10 11v5M14 11v5",
  stop: `${CIRCLE}M9.5 9.5h5v5h-5z`,
  chart: "M4 4v16h16M8 15l4-5l3 3l5-7",
  theme: `${CIRCLE}M12 3v18M12 8l6.5-2M12 13l8.5-2.7M12 18l8.5-2.7`,
  more: "M6 9l6 6l6-6",
  pen: "M4 20l1-4L16.5 4.5l3 3L8 19zM14 7l3 3",
  less: "M6 15l6-6l6 6",
  key: "M3 15a5 5 0 1 0 10 0a5 5 0 1 0-10 0M11.5 11.5L20 3M16 7l3 3",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}
