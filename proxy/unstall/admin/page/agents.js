// One row for each conversation, as in `unstall status`.

import { Fold, byId, fill, say, sync } from "./dom.js";
import { reveal } from "./flows.js";
import { duration, joined, matches, shortId } from "./words.js";

const TONES = { failed: "bad", retrying: "busy", quiet: "warn", working: "good", idle: "idle" };
const CAUSES = {
  hedge: "a second attempt is running",
  standby: "an answer waits for its retry",
  path_down: "the path is not answering",
};
const NOBODY = "No agent has sent a request yet. Try “unstall run -- opencode”.";

const fold = new Fold("agents-more", "unstall status");

export const needsAttention = (row) => row.state === "failed" || row.state === "quiet" || row.undelivered > 0;

export function drawAgents(rows, now, filter) {
  const found = rows.filter((row) => matches(filter, searchable(row)));
  const shown = fold.cut(found, (row) => needsAttention(row) || row.state === "retrying");
  const keyOf = (row) => JSON.stringify([row.proxy, row.agent, row.session]);
  sync(byId("agents"), "agent", shown, keyOf, (element, row) => drawAgent(element, row, now));
  say("agents-empty", !shown.length && (rows.length ? "No agent matches the filter." : NOBODY));
}

function searchable(row) {
  return [row.agent, row.session, row.parent, row.model, row.provider, row.state, row.category, row.cause, row.flow];
}

function drawAgent(element, row, now) {
  element.dataset.tone = row.cause === "path_down" ? "bad" : TONES[row.state];
  element.querySelector("code").title = row.session ?? "";
  element.querySelector("a").onclick = (event) => {
    event.preventDefault();
    reveal({ proxy: row.proxy, id: row.flow });
  };
  fill(element, {
    state: row.state,
    agent: row.agent,
    session: shortId(row.session),
    model: row.model,
    provider: row.provider,
    problem: joined(
      row.category,
      CAUSES[row.cause] ?? row.cause,
      row.next_try_at && `next try in ${duration(row.next_try_at - now)}`,
      row.undelivered && `${row.undelivered} undelivered`,
    ),
    change: joined(
      row.fallback && `answered by the fallback ${row.fallback}`,
      row.previous_model && `changed from ${row.previous_model}, ${duration(now - row.model_changed_at)} ago`,
    ),
    parent: row.parent && `subagent of ${shortId(row.parent)}`,
    flow: row.flow,
    for: duration(now - row.since),
  });
}
