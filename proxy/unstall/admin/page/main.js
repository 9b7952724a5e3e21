// Keeps the page in step with the proxy, and says so when it cannot.

import { byId, drawAgents, drawBanners, drawFlows, drawStalls, drawTile, duration, write } from "./views.js";

// A snapshot comes each second. A proxy that is suspended, or a path that has died, closes nothing.
const LOST_AFTER_MS = 5000;
const RECONNECT_MS = 1000;
// Other proxies write to the same history.
const STALLS_EVERY_SECONDS = 15;
const STALLS_ROUTE = "api/history?stalled=true&since=24h&limit=50";

let source = null;
let timer = null;
let latest = null;
let stalls = { entries: [], seen: null, at: 0, problem: null };

// `fetch` refuses an address that holds a login, as the page's own can.
const address = (route) => new URL(route, location.origin + location.pathname);

function connect() {
  source = new EventSource(address("api/events"));
  source.addEventListener("snapshot", (event) => {
    after(LOST_AFTER_MS, lose);
    latest = JSON.parse(event.data);
    if (latest.stalled !== stalls.seen || Math.abs(latest.at - stalls.at) > STALLS_EVERY_SECONDS) loadStalls();
    draw();
  });
  source.addEventListener("error", lose);
  after(LOST_AFTER_MS, lose);
}

function after(milliseconds, action) {
  clearTimeout(timer);
  timer = setTimeout(action, milliseconds);
}

function lose() {
  source.close();
  document.body.classList.add("lost");
  document.title = "(offline) unstall";
  drawLink("bad", "Offline");
  const age = latest ? ` What you see is from ${new Date(latest.at * 1000).toLocaleTimeString()}.` : "";
  drawBanners([`Lost the proxy at ${location.host}.${age} Trying again…`]);
  for (const button of document.querySelectorAll("button")) button.disabled = true;
  stalls.seen = null;
  after(RECONNECT_MS, connect);
}

async function ask(route, method = "GET") {
  const response = await fetch(address(route), { method, signal: AbortSignal.timeout(2 * LOST_AFTER_MS) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

async function loadStalls() {
  Object.assign(stalls, { seen: latest.stalled, at: latest.at });
  try {
    Object.assign(stalls, { entries: await ask(STALLS_ROUTE), problem: null });
  } catch (error) {
    stalls.problem = error.message;
  }
  if (!document.body.classList.contains("lost")) draw();
}

async function kill(id) {
  try {
    await ask(`api/flows/${encodeURIComponent(id)}/kill`, "POST");
    write(byId("kill-result"), `Flow ${id} is now treated as stalled.`);
  } catch (error) {
    write(byId("kill-result"), `Flow ${id} was not killed: ${error.message}.`);
  }
}

function drawLink(tone, text) {
  byId("link").dataset.tone = tone;
  write(byId("link-text"), `${text} · ${location.host}`);
}

function draw() {
  const { at, healthy, status, flows, undelivered } = latest;
  const attention = status.filter((row) => row.state === "failed" || row.undelivered).length;
  document.body.classList.remove("lost");
  document.title = attention ? `(${attention}) unstall` : "unstall";
  drawLink(healthy ? "good" : "warn", healthy ? "Live" : "Not taking requests");
  const historyProblem = latest.history_problem ?? stalls.problem;
  drawBanners([
    undelivered && `Undelivered notifications: ${undelivered}. See why with “unstall outbox”.`,
    historyProblem && `History is out of order: ${historyProblem}. Traffic is not affected.`,
  ]);

  const silences = flows.filter((flow) => flow.phase !== "tunnel").map((flow) => flow.silent_seconds);
  const real = stalls.entries.filter((entry) => !entry.drill);
  const rescued = real.filter((entry) => entry.outcome === "rescued");
  drawTile("attention", attention, attention && "bad");
  drawTile("working", status.filter((row) => row.state !== "failed" && row.state !== "idle").length);
  drawTile("silence", silences.length ? duration(Math.max(...silences)) : "–");
  drawTile("rescued", real.length ? `${rescued.length} of ${real.length}` : "–");

  drawAgents(status, at);
  drawFlows(flows, kill);
  drawStalls(stalls.entries, at);
}

connect();
