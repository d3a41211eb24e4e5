// Asks the server for its status each second, and shows it. Text from the server enters the page
// as text nodes only.

const SECONDS = 120;
const byId = (id) => document.getElementById(id);

function scaled(value, base, units) {
  const power = Math.min(Math.floor(Math.log(Math.max(value, 1)) / Math.log(base)), units.length - 1);
  return `${(value / base ** power).toFixed(power === 0 ? 0 : 1)}${units[power]}`;
}
const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const count = (value) => scaled(value, 1000, ["", " k", " M", " G"]);
const time = (seconds) => scaled(seconds, 60, [" s", " min", " h"]);

const charts = [
  ["Ops", "ops", count],
  ["Received", "bytes_received", bytes],
  ["Sent", "bytes_sent", bytes],
].map(([title, field, format]) => {
  const figure = byId("chart").content.firstElementChild.cloneNode(true);
  figure.querySelector("span").textContent = title;
  figure.querySelector("svg").ariaLabel = `${title} in each second`;
  byId("charts").append(figure);
  return { figure, field, format, rates: [] };
});

function plot(chart, before, now) {
  const [from, to] = [before.uptime_seconds, now.uptime_seconds];
  // A server that was restarted counts from zero again.
  chart.rates = to > from ? chart.rates.filter((it) => it.to > to - SECONDS) : [];
  const rate = to > from ? Math.max(0, (now[chart.field] - before[chart.field]) / (to - from)) : 0;
  chart.rates.push({ from, to, rate });
  const peak = Math.max(...chart.rates.map((it) => it.rate));
  const step = (it) => {
    const [left, right, top] = [SECONDS + it.from - to, SECONDS + it.to - to, 40 - (38 * it.rate) / (peak || 1)];
    return `${left},40 ${left},${top} ${right},${top} ${right},40`;
  };
  chart.figure.querySelector("polygon").setAttribute("points", chart.rates.map(step).join(" "));
  chart.figure.querySelector("b").textContent = `${chart.format(rate)}/s`;
  chart.figure.querySelector("small").textContent = `peak ${chart.format(peak)}/s`;
}

// Text that is replaced by the same loses its selection.
function write(node, text) {
  if (node.textContent !== `${text}`) node.textContent = text;
}

// Each column is a heading, what gives its cell from a row, and its class: "free" for text of any
// length, or "bar" for a share. A row keeps its elements for as long as its key is listed.
function fill(id, rows, keyOf, columns) {
  const table = byId(id);
  if (!table.tHead) {
    const headings = columns.map(([heading]) => Object.assign(document.createElement("th"), { textContent: heading }));
    table.createTHead().insertRow().append(...headings);
    table.createTBody();
    Object.assign(table.createTFoot().insertRow().insertCell(), { className: "none", textContent: "None." });
  }
  table.tHead.hidden = rows.length === 0;
  table.tFoot.hidden = rows.length > 0;
  const body = table.tBodies[0];
  const shown = new Map([...body.rows].map((line) => [line.dataset.key, line]));
  const lines = rows.map((row) => {
    const key = `${keyOf(row)}`;
    const line = shown.get(key) ?? newLine(key, columns);
    shown.delete(key);
    columns.forEach(([, value, kind], index) => {
      if (kind === "bar") line.cells[index].firstChild.value = value(row);
      else write(line.cells[index], value(row));
    });
    return line;
  });
  shown.forEach((line) => line.remove());
  // Moving a row would end a selection in it, so the others move around that one.
  const isSelected = (line) => line.isConnected && getSelection().containsNode(line, true);
  lines.forEach((line, index) => {
    while (isSelected(line) && body.rows[index] !== line) body.append(body.rows[index]);
    if (body.rows[index] !== line) body.insertBefore(line, body.rows[index] ?? null);
  });
}

function newLine(key, columns) {
  const line = document.createElement("tr");
  line.dataset.key = key;
  for (const [heading, , kind] of columns) {
    const cell = Object.assign(line.insertCell(), { className: kind ?? "" });
    if (kind === "bar") cell.append(document.createElement("progress"));
    else cell.dataset.heading = heading;
  }
  return line;
}

function show(status) {
  const holders = status.devices.map((it, index) => [index, it.name, it.memory_used_bytes, it.memory_limit_bytes]);
  if (status.store_limit_bytes > 0) {
    holders.push(["store", "weights on disk", status.store_used_bytes, status.store_limit_bytes]);
  }
  fill("devices", holders, ([index]) => index, [
    ["Device", ([index]) => index],
    ["Name", ([, name]) => name, "free"],
    ["In use", ([, , used, limit]) => `${bytes(used)} of ${bytes(limit)}`],
    ["", ([, , used, limit]) => used / Math.max(limit, 1), "bar"],
  ]);
  fill("sessions", status.session_list, (it) => it.id, [
    ["Session", (it) => it.id],
    ["Token", (it) => it.token_name],
    ["Label", (it) => it.label, "free"],
    ["Device", (it) => it.device_index],
    ["Peer", (it) => (it.connected ? it.peer : "link down")],
    ["Memory", (it) => bytes(it.memory_used_bytes)],
    ["Device time", (it) => `${it.device_seconds.toFixed(1)} s`],
    ["Ops", (it) => count(it.ops)],
    ["In", (it) => bytes(it.bytes_received)],
    ["Out", (it) => bytes(it.bytes_sent)],
    ["Idle", (it) => time(it.idle_seconds)],
    ["Age", (it) => time(it.age_seconds)],
  ]);
  const others = status.sessions - status.session_list.length;
  write(byId("others"), others > 0 ? `and ${others} of other tokens, which only an admin sees` : "");
  fill("errors", status.recent_errors, (it) => [it.session, it.token_name, it.message], [
    ["Ago", (it) => time(it.age_seconds)],
    ["Session", (it) => it.session ?? ""],
    ["Token", (it) => it.token_name],
    ["Label", (it) => it.label, "free"],
    ["Times", (it) => it.count],
    ["Cause", (it) => it.message, "free"],
  ]);
}

function say(id, text, isBad) {
  write(byId(id), text);
  byId(id).className = isBad ? "bad" : "";
}

const main = document.querySelector("main");
// The latest status, and when it came.
let last;
// Counts sign-ins and sign-outs, so that an answer to an earlier one is dropped.
let generation = 0;

function signOut(why, isBad) {
  generation += 1;
  last = undefined;
  sessionStorage.removeItem("token");
  main.querySelectorAll("table").forEach((table) => table.replaceChildren());
  main.hidden = byId("account").hidden = true;
  byId("sign-in").hidden = false;
  say("state", "");
  say("why", why, isBad);
  byId("token").focus();
}

// The status, or nothing if the token is refused.
async function ask(token) {
  // A header holds bytes, one for each character.
  const utf8 = String.fromCharCode(...new TextEncoder().encode(token));
  const answer = await fetch(new URL("status.json", location.origin + location.pathname), {
    headers: { Authorization: `Bearer ${utf8}` },
    signal: AbortSignal.timeout(5000),
  });
  return answer.status === 401 ? undefined : answer.json();
}

function refused(token) {
  if (last) signOut("The token is no longer good: it was revoked, or the server was restarted with another.", true);
  else if (token) signOut("The server does not know this token.", true);
  else signOut("This page shows who uses the server, so it needs a token.");
}

function answered(token, status) {
  sessionStorage.setItem("token", token);
  byId("sign-in").hidden = true;
  byId("account").hidden = !token;
  Object.assign(main, { hidden: false, className: "" });
  const { name, admin } = status.viewer;
  write(byId("who"), `Signed in as ${name || "the owner"}${admin ? " (admin)" : ""}`);
  const draining = status.draining ? ", shutting down" : "";
  say("state", `Release ${status.version}, up ${time(status.uptime_seconds)}${draining}`, status.draining);
  show(status);
  if (last) charts.forEach((chart) => plot(chart, last.status, status));
  last = { status, at: Date.now() };
}

function unanswered() {
  main.className = "stale";
  const age = last ? ` These figures are ${time((Date.now() - last.at) / 1000)} old.` : "";
  say("state", `The server does not answer.${age}`, true);
}

async function follow(token) {
  for (const started = ++generation; started === generation; await new Promise((done) => setTimeout(done, 1000))) {
    const status = await ask(token).catch(() => null);
    if (started !== generation) return;
    if (status === null) unanswered();
    else if (status) answered(token, status);
    else refused(token);
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  follow(byId("token").value.trim());
  event.target.reset();
});
byId("sign-out").addEventListener("click", () => signOut("You have signed out."));
follow(sessionStorage.getItem("token") ?? "");
