// The latest stalls. Each opens to a lane for each attempt, and to the text of `unstall history ID`.

import { ask } from "./api.js";
import { byId, fill, sync, write } from "./dom.js";
import { drawTimeline } from "./timeline.js";
import { duration, joined, shortId } from "./words.js";

const OUTCOME_TONES = { ok: "good", rescued: "good", standby: "busy", aborted: "bad", provider_error: "bad" };
const RESULT_TONES = { delivered: "good", kept: "good", stalled: "bad", error: "bad" };

export function drawStalls(requests, now) {
  const keyOf = (request) => `${request.id} ${request.at}`;
  sync(byId("stalls"), "stall", requests, keyOf, (element, request, isNew) => {
    // It was ended so that the agent's retry could take its hedge's answer.
    const isStandby = request.outcome === "aborted" && request.kind === "overtaken";
    const outcome = isStandby ? "standby" : request.outcome;
    element.dataset.tone = OUTCOME_TONES[outcome] ?? "idle";
    fill(element, {
      kind: verdict(request),
      model: request.model,
      agent: joined(request.agent, shortId(request.session)),
      took: duration(request.duration_seconds),
      outcome,
      when: `${duration(now - request.at)} ago`,
      command: `unstall history ${request.id}`,
    });
    if (!isNew) return;
    drawTimeline(element.querySelector(".timeline"), request.timeline, 0, request.timeline.at(-1)?.seconds);
    const details = element.querySelector("details");
    details.addEventListener("toggle", () => details.open && loadDetail(element, request));
  });
}

function verdict(request) {
  const words = request.kind === "overtaken" ? "hedge won" : request.kind;
  return request.drill ? `${words} (drill)` : words;
}

async function loadDetail(element, request) {
  const route = `api/history/${encodeURIComponent(request.id)}`;
  try {
    const [detail, text] = await Promise.all([ask(route), ask(`${route}/text`)]);
    drawLanes(element.querySelector(".lanes"), detail);
    drawEvidence(element, text);
    fill(element, { problem: null });
  } catch (error) {
    fill(element, { problem: `The detail did not load: ${error.message}.` });
  }
}

function drawLanes(list, { request, attempts, started_utc: started }) {
  const since = (moment) => (Date.parse(moment) - Date.parse(started)) / 1000;
  const ordered = attempts.toSorted((a, b) => a.number - b.number);
  sync(list, "lane", ordered, (attempt) => attempt.number, (lane, attempt) => {
    const hasWon = request.hedges > 0 && RESULT_TONES[attempt.result] === "good";
    lane.dataset.tone = RESULT_TONES[attempt.result] ?? "idle";
    fill(lane, {
      name: `Attempt ${attempt.number}, ${attempt.cause}`,
      result: hasWon ? "won" : (attempt.kind ?? attempt.category ?? attempt.result),
    });
    const own = attempt.timeline.filter((point) => !point.what.startsWith("hedge"));
    const points = [...own, { seconds: since(attempt.ended_utc), what: "end" }];
    drawTimeline(lane.querySelector(".timeline"), points, since(attempt.started_utc), request.duration_seconds);
  });
}

function drawEvidence(element, text) {
  const blocks = text.split("\n\n").map((section) => {
    const block = document.createElement("pre");
    block.textContent = section;
    return block;
  });
  element.querySelector(".evidence").replaceChildren(...blocks);
  const button = element.querySelector("button");
  // A browser gives the clipboard only to a page on loopback or HTTPS.
  button.hidden = !navigator.clipboard;
  button.onclick = () => navigator.clipboard.writeText(text).then(
    () => write(button, "Copied"),
    (error) => fill(element, { problem: `It was not copied: ${error.message}` }),
  );
}
