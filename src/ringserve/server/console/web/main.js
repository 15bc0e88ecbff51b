import { server, serverReady, unlock } from "./api.js";
import { byId } from "./dom.js";
import { LiveView } from "./live.js";
import { NodeView } from "./node.js";
import { SimulatorView } from "./simulator.js";

const NAMES = ["simulator", "live", "node"];

const keyForm = byId("key-form");
let views = null;
let modelName;

function onReady(setup) {
  if (!views) {
    modelName = setup.served?.name;
    byId("served").textContent = setup.served ? `Serving ${modelName}` : "Planner only";
    views = { simulator: new SimulatorView(setup) };
    if (setup.served) Object.assign(views, { live: new LiveView(setup.served), node: new NodeView(setup.served) });
  }
  byId("trouble").textContent = setup.served?.name === modelName ? "" : "The server has another model now. Reload the page.";
  if (byId("tabs").hidden) setLocked(false);
}

function setLocked(locked) {
  byId("key").value = "";
  keyForm.hidden = !locked;
  byId("tabs").hidden = locked;
  route();
  if (locked) {
    byId("trouble").textContent = "";
    byId("key").focus();
  }
}

function route() {
  if (!views) return;
  const current = keyForm.hidden ? (NAMES.find((name) => location.hash === `#${name}`) ?? NAMES[0]) : null;
  byId("no-model").hidden = current === null || current in views;
  for (const link of byId("tabs").children) {
    link.ariaCurrent = link.hash === `#${current}` ? "page" : null;
  }
  for (const [name, view] of Object.entries(views)) {
    byId(`${name}-view`).hidden = name !== current;
    view.setVisible(name === current);
  }
}

keyForm.onsubmit = async (event) => {
  event.preventDefault();
  keyForm.inert = true;
  await unlock(byId("key").value.trim()).catch((error) => (byId("trouble").textContent = error.message));
  keyForm.inert = false;
  (keyForm.hidden ? byId("tabs").querySelector("[aria-current]") : byId("key")).focus();
};
addEventListener("hashchange", route);
server.addEventListener("ready", ({ detail }) => onReady(detail));
server.addEventListener("locked", () => setLocked(true));
server.addEventListener("outage", ({ detail }) => (byId("trouble").textContent = detail));

if (document.documentElement.dataset.key === "needed") setLocked(true);
else serverReady();
