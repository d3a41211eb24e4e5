// The form, the pointer and the canvas. The module computes each picture on the server.
import init, { Viewer } from "./fractal.js";

const [form, button, canvas, state, costs] = ["form", "button", "canvas", "#state", "#costs"].map((it) =>
  document.querySelector(it),
);
const { width, height } = canvas;
const STEPS = 160;
// Below this side of a pixel, f32 cannot tell two neighbours apart.
const [FINEST, COARSEST] = [2e-7, 0.02];
const view = { x: -0.7, y: 0, pitch: 3.6 / width };
let session;

const colours = Array.from({ length: STEPS + 1 }, (_, steps) => {
  const wave = (phase) => 255 * Math.min(1, steps / 14) * (0.5 + 0.5 * Math.cos(0.9 * Math.sqrt(steps) + phase));
  return steps === STEPS ? [0, 0, 0, 255] : [wave(0.9), wave(1.7), wave(3.0), 255];
});
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : `${(bytes / 1024).toFixed(1)} KiB`);

function say(text, isBad = false) {
  Object.assign(state, { textContent: text, className: isBad ? "bad" : "" });
}

// One frame is on its way at a time, and the next is of the view as it is by then.
async function redraw() {
  const mine = session;
  if (!mine) return;
  mine.isStale = true;
  if (mine.isDrawing) return;
  mine.isDrawing = true;
  try {
    while (mine.isStale && mine === session) {
      mine.isStale = false;
      const start = performance.now();
      const frame = await mine.viewer.draw(view.x, view.y, view.pitch, width, height);
      if (mine === session) show(frame, performance.now() - start);
      frame.free();
    }
  } catch (error) {
    // The next frame replaces this. The end of the session is for `follow` to tell.
    if (mine === session) costs.textContent = `The frame failed: ${error.message}`;
  }
  mine.isDrawing = false;
  if (mine !== session) mine.viewer.free();
}

function show({ steps, sent, received, reconnects }, millis) {
  const image = new ImageData(width, height);
  steps.forEach((count, pixel) => image.data.set(colours[count], 4 * pixel));
  canvas.getContext("2d").putImageData(image, 0, 0);
  costs.textContent =
    `Frame ${++session.frames}: ${millis.toFixed(0)} ms, ${size(sent - session.sent)} sent, ` +
    `${size(received - session.received)} received. Reconnects: ${reconnects}.`;
  Object.assign(session, { sent, received });
}

async function follow(mine) {
  const [watch, connected] = [mine.viewer.watch(), `Connected to ${mine.viewer.name()}`];
  try {
    for (let trouble; mine === session; trouble = await watch.trouble()) say(trouble ?? connected, !!trouble);
  } catch (error) {
    if (mine === session) say(error.message, true);
  }
  watch.free();
}

form.onsubmit = async () => {
  if (session && !session.isDrawing) session.viewer.free();
  [session, button.disabled, costs.textContent] = [undefined, true, ""];
  say("Connecting…");
  try {
    // The whole line that a server prints for pasting is taken too.
    const [typed, token] = [form.device.value, form.token.value.trim()];
    const spec = typed.match(/\b(wss?|iroh):\/\/[^\s'"]+/i)?.[0] ?? typed;
    const viewer = await Viewer.connect(spec, token || (typed.match(/TELETENSOR_TOKEN='?([^\s']+)/)?.[1] ?? ""));
    session = { viewer, frames: 0, sent: 0, received: 0 };
    follow(session);
    redraw();
  } catch (error) {
    say(error.message, true);
  }
  button.disabled = false;
};

function pan(right, down) {
  view.x += right * view.pitch;
  view.y += down * view.pitch;
  redraw();
}

// The point that lies `right` and `down` pixels from the centre stays where it is.
function zoom(factor, right = 0, down = 0) {
  const pitch = Math.min(COARSEST, Math.max(FINEST, view.pitch * factor));
  const shift = view.pitch / pitch - 1;
  view.pitch = pitch;
  pan(right * shift, down * shift);
}

const scale = () => width / canvas.clientWidth;
canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
canvas.onpointermove = (event) => event.buttons && pan(-event.movementX * scale(), -event.movementY * scale());
canvas.onwheel = (event) => {
  event.preventDefault();
  zoom(1.002 ** event.deltaY, event.offsetX * scale() - width / 2, event.offsetY * scale() - height / 2);
};
canvas.onkeydown = (event) => {
  const way = { ArrowLeft: [-40, 0], ArrowRight: [40, 0], ArrowUp: [0, -40], ArrowDown: [0, 40] }[event.key];
  const factor = { "+": 0.7, "=": 0.7, "-": 1 / 0.7 }[event.key];
  if (way) pan(...way);
  else if (factor) zoom(factor);
  else return;
  event.preventDefault();
};

try {
  await init();
  button.disabled = false;
  say(`Start a server with: teletensor serve --allow-origin ${location.origin}`);
} catch (error) {
  say(`The module did not load: ${error.message}`, true);
}
