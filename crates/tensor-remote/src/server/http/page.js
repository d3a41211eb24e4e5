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

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children);
  return made;
}

// Each column is a heading, what gives its cell from a row, and whether that is free text.
function fill(id, rows, columns) {
  const heads = columns.map(([heading]) => element("th", "", heading));
  const cells = (row) => columns.map(([, cell, free]) => element("td", free ?? "", cell(row)));
  const lines = rows.length ? [heads, ...rows.map(cells)] : [[element("td", "none", "None.")]];
  byId(id).replaceChildren(...lines.map((line) => element("tr", "", ...line)));
}

function show(status) {
  const holders = status.devices.map((it, index) => [index, it.name, it.memory_used_bytes, it.memory_limit_bytes]);
  if (status.store_limit_bytes > 0) {
    holders.push(["store", "weights on disk", status.store_used_bytes, status.store_limit_bytes]);
  }
  fill("devices", holders, [
    ["Device", ([index]) => index],
    ["Name", ([, name]) => name, "free"],
    ["In use", ([, , used, limit]) => `${bytes(used)} of ${bytes(limit)}`],
    ["", ([, , value, max]) => Object.assign(element("progress", ""), { max, value })],
  ]);
  fill("sessions", status.session_list, [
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
  const hidden = status.sessions - status.session_list.length;
  byId("hidden").textContent = hidden > 0 ? `and ${hidden} of other tokens, which only an admin sees` : "";
  fill("errors", status.recent_errors, [
    ["Ago", (it) => time(it.age_seconds)],
    ["Session", (it) => it.session ?? ""],
    ["Token", (it) => it.token_name],
    ["Times", (it) => it.count],
    ["Cause", (it) => it.message, "free"],
  ]);
}

function say(text, isBad) {
  Object.assign(byId("state"), { textContent: text, className: isBad ? "bad" : "" });
}

for (let before; ; await new Promise((done) => setTimeout(done, 1000))) {
  try {
    const answer = await fetch(new URL("status.json", location.origin + location.pathname), {
      signal: AbortSignal.timeout(5000),
    });
    if (answer.status === 401) {
      say("The token is no longer good. Reload the page to give another.", true);
      break;
    }
    const now = await answer.json();
    say(`Release ${now.version}, up ${time(now.uptime_seconds)}${now.draining ? ", shutting down" : ""}`, now.draining);
    show(now);
    if (before) charts.forEach((chart) => plot(chart, before, now));
    before = now;
  } catch {
    say("The server does not answer. This is its last known state.", true);
  }
}
