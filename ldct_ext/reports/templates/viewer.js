const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const data = JSON.parse(byId("data").textContent);
const canvases = [...document.querySelectorAll("canvas")];
const windowNames = Object.keys(data.windows).sort((a, b) => (b === "soft tissue") - (a === "soft tissue"));
const viewNames = Object.keys(data.views).sort((a, b) => (b === "axial") - (a === "axial"));
const MOST_ZOOM = 16;

// `centre` is the place in the image, and `pointer` the place on a canvas, as shares of their sides from the middle.
const state = { view: "axial", window: data.window, zoom: 1, centre: [0, 0], pointer: null };
for (const each of Object.values(data.views)) each.index = each.planes.length >> 1;
const view = () => data.views[state.view];
let shown = null;

// The inverse of `packed` in viewer.py. Returns before, after and their difference.
async function unpacked(text, width) {
  const deflated = await fetch("data:application/octet-stream;base64," + text);
  const inflated = new Response(deflated.body.pipeThrough(new DecompressionStream("deflate")));
  const bytes = new Uint8Array(await inflated.arrayBuffer());
  const count = bytes.length / 4;
  const signed = (n) => {
    const value = bytes[n] | (bytes[2 * count + n] << 8);
    return (value >> 1) ^ -(value & 1);
  };
  const before = new Int16Array(count), after = new Int16Array(count), removed = new Int32Array(count);
  for (let n = 0, down = 0, difference = 0; n < count; n++) {
    if (n % width === 0) down = difference = 0;
    down += signed(n);
    difference += signed(count + n);
    after[n] = (n < width ? 0 : after[n - width]) + down;
    before[n] = after[n] + difference;
    removed[n] = before[n] - after[n];
  }
  return [before, after, removed];
}

function windowed(hu, [low, high]) {
  const { width, rows } = view();
  const image = new ImageData(width, rows.length);
  rows.forEach((row, y) => {
    for (let x = 0; row >= 0 && x < width; x++) {
      const at = 4 * (y * width + x);
      image.data[at] = image.data[at + 1] = image.data[at + 2] = (255 * (hu[row * width + x] - low)) / (high - low);
      image.data[at + 3] = 255;
    }
  });
  const picture = new OffscreenCanvas(width, rows.length);
  picture.getContext("2d").putImageData(image, 0, 0);
  return picture;
}

async function load() {
  const wanted = () => view().planes[view().index];
  const text = wanted();
  const planes = await unpacked(text, view().width);
  if (text !== wanted()) return; // the user has moved on
  const ranges = [data.windows[state.window], data.windows[state.window], [-data.differenceLimit, data.differenceLimit]];
  shown = { view: view(), planes, pictures: planes.map((hu, n) => windowed(hu, ranges[n])) };
  document.querySelectorAll(".range").forEach((label, n) => (label.textContent = `${ranges[n].join(" to ")} HU`));
  for (const button of document.querySelectorAll("button[name]")) {
    button.setAttribute("aria-pressed", state[button.name] === button.textContent);
  }
  Object.assign(byId("slider"), { max: view().planes.length - 1, value: view().index });
  byId("place").textContent = view().labels[view().index];
  draw();
}

// The image's width and height, as shares of a canvas's side.
function extent() {
  const { width, rows, pixelMm } = shown.view;
  const millimetres = [width * pixelMm[0], rows.length * pixelMm[1]];
  return millimetres.map((side) => (state.zoom * side) / Math.max(...millimetres));
}

function valueUnderPointer(hu) {
  const { width, rows } = shown.view;
  const [x, y] = extent().map((size, axis) => 0.5 + state.centre[axis] + state.pointer[axis] / size);
  const row = rows[Math.floor(y * rows.length)];
  return row >= 0 && x >= 0 && x < 1 ? `${hu[row * width + Math.floor(x * width)]} HU` : "";
}

function draw() {
  if (!shown) return;
  state.centre = state.centre.map((share) => clamp(share, -0.5, 0.5));
  canvases.forEach((canvas, n) => {
    const side = (canvas.width = canvas.height = Math.round(canvas.clientWidth * devicePixelRatio));
    const sizes = extent().map((share) => share * side);
    const corner = sizes.map((size, axis) => side / 2 - (0.5 + state.centre[axis]) * size);
    const context = canvas.getContext("2d");
    context.imageSmoothingQuality = "high";
    context.drawImage(shown.pictures[n], ...corner, ...sizes);
    document.querySelectorAll("output")[n].value = state.pointer ? valueUnderPointer(shown.planes[n]) : "";
    if (!state.pointer) return;
    const [x, y] = state.pointer.map((share) => (0.5 + share) * side);
    context.strokeStyle = "#ffd25e";
    context.strokeRect(x - 6, y - 6, 12, 12);
  });
}

function choose(name, value) {
  if (name === "view") Object.assign(state, { zoom: 1, centre: [0, 0] });
  state[name] = value;
  load();
}

function goTo(index) {
  view().index = clamp(index, 0, view().planes.length - 1);
  load();
}

// What lies under the pointer stays there.
function zoomBy(factor) {
  const before = extent();
  state.zoom = clamp(state.zoom * factor, 1, MOST_ZOOM);
  const anchor = state.pointer ?? [0, 0];
  const moved = extent().map((size, axis) => state.centre[axis] + anchor[axis] / before[axis] - anchor[axis] / size);
  state.centre = state.zoom > 1 ? moved : [0, 0];
  draw();
}

for (const [name, values] of Object.entries({ window: windowNames, view: viewNames })) {
  for (const value of values) {
    const button = Object.assign(document.createElement("button"), { name, textContent: value });
    button.onclick = () => choose(name, value);
    byId(name + "s").append(button);
  }
}

const keys = {
  ArrowUp: () => goTo(view().index + 1),
  ArrowDown: () => goTo(view().index - 1),
  ArrowRight: () => goTo(view().index + 1),
  ArrowLeft: () => goTo(view().index - 1),
  PageUp: () => goTo(view().index + 10),
  PageDown: () => goTo(view().index - 10),
  Home: () => goTo(0),
  End: () => goTo(Infinity),
  "+": () => zoomBy(1.5),
  "=": () => zoomBy(1.5),
  "-": () => zoomBy(1 / 1.5),
  0: () => zoomBy(0),
  v: () => choose("view", viewNames[(viewNames.indexOf(state.view) + 1) % viewNames.length]),
};
windowNames.forEach((name, n) => (keys[n + 1] = () => choose("window", name)));
addEventListener("keydown", (event) => {
  const action = keys[event.key] ?? keys[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
addEventListener("resize", draw);
byId("in").onclick = keys["+"];
byId("out").onclick = keys["-"];
byId("fit").onclick = keys[0];
byId("slider").oninput = (event) => goTo(Number(event.target.value));

for (const canvas of canvases) {
  canvas.onwheel = (event) => {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) zoomBy(1.2 ** -Math.sign(event.deltaY));
    else goTo(view().index - Math.sign(event.deltaY));
  };
  canvas.onpointerdown = canvas.onpointermove = (event) => {
    const pointer = [event.offsetX, event.offsetY].map((pixels) => pixels / canvas.clientWidth - 0.5);
    if (event.type === "pointermove" && event.buttons && state.pointer && state.zoom > 1) {
      state.centre = extent().map((size, axis) => state.centre[axis] - (pointer[axis] - state.pointer[axis]) / size);
    }
    state.pointer = pointer;
    draw();
  };
  canvas.onpointerleave = () => {
    state.pointer = null;
    draw();
  };
}
load();
