// Draws the page. Text from the wire only ever goes into `textContent`, and elements are kept from one
// snapshot to the next, so that focus, selections and open timelines survive.

const MAX_ROWS = 200;
const STATE_TONES = { failed: "bad", retrying: "busy", quiet: "warn", working: "good", idle: "idle" };
const OUTCOME_TONES = { ok: "good", rescued: "good", aborted: "bad", provider_error: "bad", cancelled: "idle" };

export const byId = (id) => document.getElementById(id);

export function write(element, value) {
  const text = String(value ?? "");
  if (element.textContent !== text) element.textContent = text;
}

function fill(element, values) {
  for (const [slot, value] of Object.entries(values)) write(element.querySelector(`[data-slot="${slot}"]`), value);
}

function sync(parent, template, items, keyOf, update) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.key)) kept.set(child.key, child);
    else child.remove();
  }
  [...wanted].forEach(([key, item], position) => {
    const element = kept.get(key) ?? byId(template).content.firstElementChild.cloneNode(true);
    element.key = key;
    update(element, item, !kept.has(key));
    if (parent.children[position] !== element) parent.insertBefore(element, parent.children[position] ?? null);
  });
}

function note(id, count, command) {
  const element = byId(id);
  element.original ??= [...element.childNodes];
  element.hidden = count > 0 && count <= MAX_ROWS;
  if (count > MAX_ROWS) write(element, `And ${count - MAX_ROWS} more: ${command} lists them all.`);
  else if (element.firstChild !== element.original[0]) element.replaceChildren(...element.original);
}

export function duration(seconds) {
  if (seconds < 9.95) return `${Math.max(seconds, 0).toFixed(1)}s`;
  const whole = Math.round(seconds);
  if (whole < 600) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m`;
  return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
}

function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

const joined = (...parts) => parts.filter(Boolean).join(" · ");
const short = (id) => (id?.length > 18 ? `${id.slice(0, 8)}…${id.slice(-6)}` : id);

export function drawTile(name, value, tone) {
  const tile = byId(`tile-${name}`);
  write(tile.lastElementChild, value);
  tile.dataset.tone = tone || "";
}

export function drawBanners(messages) {
  sync(byId("banners"), "banner", messages.filter(Boolean), String, write);
}

export function drawAgents(rows, now) {
  const keyOf = (row) => JSON.stringify([row.agent, row.session]);
  sync(byId("agents"), "agent", rows.slice(0, MAX_ROWS), keyOf, (element, row) => {
    element.dataset.tone = STATE_TONES[row.state];
    element.querySelector("code").title = row.session ?? "";
    fill(element, {
      state: row.state,
      agent: row.agent,
      session: short(row.session),
      model: row.model,
      provider: row.provider,
      problem: joined(row.category, row.undelivered && `${row.undelivered} undelivered`),
      change: row.previous_model && `changed from ${row.previous_model}, ${duration(now - row.model_changed_at)} ago`,
      parent: row.parent && `subagent of ${short(row.parent)}`,
      for: duration(now - row.since),
    });
  });
  note("agents-empty", rows.length, "unstall status");
}

export function drawFlows(flows, kill) {
  // Oldest first, whatever their silence, so that no button moves away from under the pointer.
  const isTunnel = (flow) => flow.phase === "tunnel";
  const ordered = flows.toSorted((a, b) => isTunnel(a) - isTunnel(b) || b.age_seconds - a.age_seconds);
  const hadFocus = byId("flows").contains(document.activeElement);
  sync(byId("flows"), "flow", ordered.slice(0, MAX_ROWS), (flow) => flow.id, (element, flow, isNew) => {
    const { deadline, tcp } = flow;
    const used = deadline ? Math.min(Math.max(1 - deadline.remaining_seconds / deadline.limit_seconds, 0), 1) : 0;
    const tunnel = isTunnel(flow);
    element.dataset.tone = tcp?.probes > 1 || used > 0.8 ? "bad" : used > 0.2 ? "warn" : tunnel ? "idle" : "good";
    const stuck = flow.since_progress_seconds > flow.silent_seconds + 5;
    fill(element, {
      who: tunnel ? flow.host : flow.agent,
      model: flow.model,
      id: flow.id,
      facts: joined(!tunnel && flow.provider, flow.phase, flow.attempt > 1 && `attempt ${flow.attempt}`, size(flow.bytes)),
      tcp: tcp && joined(
        `TCP sent ${duration(tcp.last_send_seconds)} ago`,
        `received ${duration(tcp.last_receive_seconds)} ago`,
        `${tcp.unacked} unacked`,
        `${tcp.probes} probes`,
      ),
      silence: joined(
        `Silent ${duration(flow.silent_seconds)}`,
        stuck && `no progress ${duration(flow.since_progress_seconds)}`,
      ),
      deadline: deadline ? `${deadline.kind} in ${duration(deadline.remaining_seconds)}` : "no deadline",
      diagnosis: flow.diagnosis,
      flag: flow.diagnosis.includes(flow.guard_flag) ? null : flow.guard_flag,
    });
    const bar = element.querySelector(".bar");
    bar.hidden = !deadline;
    bar.setAttribute("aria-valuenow", Math.round(used * 100));
    bar.firstElementChild.style.width = `${used * 100}%`;
    const button = element.querySelector("button");
    button.disabled = false;
    if (isNew) {
      button.setAttribute("aria-label", `Kill flow ${flow.id}`);
      button.title = tunnel ? "Close this tunnel" : "Treat it as stalled now: replay it, or end it so that the client retries";
      button.addEventListener("click", () => kill(flow.id));
    }
  });
  if (hadFocus && !byId("flows").contains(document.activeElement)) byId("flows-title").focus({ preventScroll: true });
  note("flows-empty", flows.length, "unstall flows");
}

export function drawStalls(entries, now) {
  const providers = new Map();
  for (const entry of entries) providers.set(entry.provider, [...(providers.get(entry.provider) ?? []), entry]);
  sync(byId("stalls"), "provider", [...providers], ([name]) => name, (card, [name, stalls]) => {
    const rescued = stalls.filter((entry) => entry.outcome === "rescued").length;
    fill(card, { provider: name, count: `${stalls.length} stalled, ${rescued} rescued` });
    sync(card.querySelector("ul"), "stall", stalls, (entry) => `${entry.id} ${entry.at}`, (element, entry, isNew) => {
      element.dataset.tone = OUTCOME_TONES[entry.outcome];
      fill(element, {
        kind: entry.drill ? `${entry.kind} (drill)` : entry.kind,
        model: entry.model,
        agent: entry.agent,
        took: duration(entry.duration_seconds),
        outcome: entry.outcome,
        when: `${duration(now - entry.at)} ago`,
      });
      if (isNew) drawTimeline(element, entry.timeline);
    });
  });
  byId("stalls-empty").hidden = entries.length > 0;
}

function drawTimeline(element, timeline) {
  const total = timeline.at(-1)?.seconds || 1;
  const parts = [];
  let from = 0;
  let answering = false;
  for (const { seconds, what } of timeline) {
    const stalled = what.startsWith("stall:");
    const name = stalled ? "lost" : answering ? "answer" : "waiting";
    if (parts.at(-1)?.name === name) parts.at(-1).seconds += seconds - from;
    else if (stalled || seconds > from) parts.push({ name, seconds: seconds - from });
    const step = document.createElement("li");
    step.textContent = `${duration(seconds)} ${what}`;
    element.querySelector(".steps").append(step);
    answering = !stalled && (answering || what === "content");
    from = seconds;
  }
  for (const { name, seconds } of parts) {
    const part = document.createElement("i");
    part.dataset.part = name;
    part.style.flex = `${(100 * seconds) / total}`;
    part.title = duration(seconds);
    element.querySelector(".timeline").append(part);
  }
}
