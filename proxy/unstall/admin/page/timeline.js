// Draws a request's or an attempt's points in time as one bar.

import { duration } from "./words.js";

// The bar begins at `start`, on a scale of `total` seconds.
export function drawTimeline(element, points, start, total) {
  const percent = (seconds) => `${(100 * seconds) / (total || 1)}%`;
  const pieces = partsOf(points, start).map(({ name, from, to }) => {
    const piece = document.createElement("i");
    piece.dataset.part = name;
    piece.style.left = percent(from);
    piece.style.width = percent(to - from);
    piece.title = duration(to - from);
    return piece;
  });
  element.replaceChildren(...pieces);
}

// Each point names the stretch that leads up to it.
function partsOf(points, start) {
  const parts = [];
  let doing = "waiting";
  let beforeHedge = "waiting";
  let from = Math.max(start, 0);
  for (const { seconds, what } of points) {
    const isVerdict = what.startsWith("stall:");
    const endsSilence = (isVerdict && doing !== "hedge") || what === "hedge";
    const name = endsSilence ? "lost" : doing;
    const to = Math.max(seconds, from);
    if (parts.at(-1)?.name === name) parts.at(-1).to = to;
    else if (isVerdict || to > from) parts.push({ name, from, to });
    from = to;

    if (what === "hedge") {
      beforeHedge = doing;
      doing = "hedge";
    } else if (doing === "hedge") {
      if (what === "hedge:won") doing = "answer";
      else if (what.startsWith("hedge:")) doing = beforeHedge;
    } else if (isVerdict || what === "error") doing = "waiting";
    else if (what === "content") doing = "answer";
  }
  return parts;
}
