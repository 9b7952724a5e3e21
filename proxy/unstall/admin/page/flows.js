// The open flows, the stuck ones first. The row under the pointer, and all above it, stay where they are.

import { Fold, byId, fill, redraw, say, sync } from "./dom.js";
import { KillButton } from "./kill.js";
import { duration, joined, matches, shortId, size } from "./words.js";

const TONES = { path_down: "bad", quiet: "warn", retrying: "busy" };
const MOVING_SECONDS = 2;
const HEARTBEAT_SECONDS = 5;

const list = byId("flows");
const fold = new Fold("flows-more", "unstall flows");
let lastFilter = "";

export const isTunnel = (flow) => flow.phase === "tunnel";
export const isStuck = (flow) => flow.concern === "quiet" || flow.concern === "path_down";
export const silence = (flow) => flow.since_progress_seconds ?? flow.silent_seconds;

const keyOf = (flow) => `${flow.proxy} ${flow.id}`;

export function drawFlows(flows, filter) {
  const hadFocus = list.contains(document.activeElement);
  const open = new Map(flows.map((flow) => [keyOf(flow), flow]));
  const found = flows.filter((flow) => matches(filter, searchable(flow)));
  const wanted = fold.cut(found, (flow) => flow.concern);
  const shown = filter === lastFilter ? withRowsThatStay(wanted, open) : wanted;
  lastFilter = filter;

  sync(list, "flow", shown, keyOf, (row, flow) => drawFlow(row, flow, !open.has(keyOf(flow))));
  // Only now does each button have its place.
  for (const row of list.children) row.kill.follow(row.flow, { ended: !open.has(row.key), stuck: isStuck(row.flow) });
  if (hadFocus && !list.contains(document.activeElement)) byId("flows-title").focus({ preventScroll: true });
  say("flows-empty", !shown.length && (flows.length ? "No flow matches the filter." : "No request is open."));
}

// Scroll to an agent's flow. If its row is not drawn, the filter finds it.
export function reveal(flow) {
  const find = () => [...list.children].find((row) => row.key === keyOf(flow));
  if (!find()) {
    byId("filter").value = flow.id;
    redraw();
  }
  find()?.focus();
}

function withRowsThatStay(wanted, open) {
  const rows = [...list.children];
  const current = (row) => open.get(row.key) ?? row.flow;
  const pinned = rows.slice(0, rows.findIndex((row) => row.matches(":hover")) + 1).map(current);
  const shown = [...new Set([...pinned, ...wanted])];
  rows.forEach((row, position) => {
    if (row.kill.hasNews && !shown.includes(current(row))) shown.splice(position, 0, current(row));
  });
  return shown;
}

function searchable(flow) {
  return [flow.id, flow.agent, flow.session, flow.parent, flow.model, flow.provider, flow.host, flow.phase, flow.concern];
}

function drawFlow(row, flow, ended) {
  const tunnel = isTunnel(flow);
  row.flow = flow;
  row.kill ??= new KillButton(row, flow, tunnel);
  row.dataset.tone = ended ? "idle" : (TONES[flow.concern] ?? (tunnel ? "idle" : "good"));
  row.classList.toggle("ended", ended);
  row.querySelector('[data-slot="session"]').title = flow.session ?? "";
  fill(row, {
    who: tunnel ? flow.host : flow.agent,
    session: shortId(flow.session),
    model: flow.model,
    id: flow.id,
    facts: joined(
      !tunnel && flow.provider,
      flow.phase,
      flow.attempt > 1 && `attempt ${flow.attempt}`,
      size(flow.bytes),
      flow.fallback && `on the fallback ${flow.fallback}`,
    ),
    tcp: flow.concern && flow.tcp ? tcpFigures(flow.tcp) : null,
    headline: ended ? "Ended" : headline(flow),
    next: !ended && whatComesNext(flow),
    diagnosis: flow.diagnosis,
    flag: !flow.diagnosis.includes(flow.guard_flag) && flow.guard_flag,
  });
  drawBar(row.querySelector(".bar"), flow);
  const racing = flow.attempts.length > 1 ? flow.attempts : [];
  sync(row.querySelector(".attempts"), "attempt", racing, (attempt) => attempt.number, drawAttempt);
}

function headline(flow) {
  if (flow.next_try) return `Retrying: ${flow.next_try.cause}`;
  const silent = `Silent ${duration(flow.silent_seconds)}`;
  if (flow.concern === "path_down") return joined("Path not answering", silent.toLowerCase());
  if (silence(flow) > flow.silent_seconds + HEARTBEAT_SECONDS) return `No progress for ${duration(silence(flow))}`;
  if (flow.phase === "streaming" && silence(flow) < MOVING_SECONDS) return "Answering";
  return silent;
}

function whatComesNext({ deadline, next_try: nextTry, hedge_in_seconds: hedgeIn }) {
  if (nextTry) return `next try in ${duration(nextTry.in_seconds)}`;
  return joined(
    hedgeIn !== null && `hedge in ${duration(hedgeIn)}`,
    deadline ? `${deadline.kind} limit in ${duration(deadline.remaining_seconds)}` : "no limit",
  );
}

function tcpFigures(tcp) {
  return joined(
    `TCP sent ${duration(tcp.last_send_seconds)} ago`,
    `received ${duration(tcp.last_receive_seconds)} ago`,
    `${tcp.unacked} unacked`,
    `${tcp.probes} probes`,
  );
}

function drawBar(bar, { deadline, hedge_in_seconds: hedgeIn }) {
  bar.hidden = !deadline;
  if (!deadline) return;
  const [used, hedge] = bar.children;
  const percentAfter = (seconds) => {
    const share = 1 - (deadline.remaining_seconds - seconds) / deadline.limit_seconds;
    return 100 * Math.min(Math.max(share, 0), 1);
  };
  bar.setAttribute("aria-valuenow", Math.round(percentAfter(0)));
  used.style.width = `${percentAfter(0)}%`;
  hedge.hidden = hedgeIn === null;
  hedge.style.left = `${percentAfter(hedgeIn)}%`;
}

function drawAttempt(element, attempt) {
  element.dataset.tone = attempt.cause === "hedge" ? "busy" : "warn";
  fill(element, {
    name: `Attempt ${attempt.number}, ${attempt.cause}`,
    facts: joined(attempt.phase, size(attempt.bytes), `last progress ${duration(attempt.since_progress_seconds)} ago`),
  });
}
