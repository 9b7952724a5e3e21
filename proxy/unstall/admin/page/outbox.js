// Notifications that are pending or undelivered, as in `unstall outbox`.

import { ask } from "./api.js";
import { byId, fill, say, sync } from "./dom.js";
import { duration, joined } from "./words.js";

const MAX_ROWS = 10;

let loading = false;

export async function followOutbox({ at, pending, undelivered }) {
  if (!pending && !undelivered) draw([], at);
  if ((!pending && !undelivered) || loading) return;
  loading = true;
  try {
    draw(await ask("api/outbox"), at);
  } catch (error) {
    byId("outbox-section").hidden = false;
    say("outbox-more", `${pending + undelivered} are waiting, but the list did not load: ${error.message}.`);
  } finally {
    loading = false;
  }
}

function draw(deliveries, now) {
  // Only the first in a target's queue has been tried, and so has a cause.
  const ordered = deliveries.toSorted((a, b) => !a.reason - !b.reason || b.at - a.at);
  const keyOf = (delivery) => `${delivery.id} ${delivery.target}`;
  byId("outbox-section").hidden = !deliveries.length;
  sync(byId("outbox"), "delivery", ordered.slice(0, MAX_ROWS), keyOf, (element, delivery) => {
    element.dataset.tone = delivery.state === "pending" ? "warn" : "bad";
    fill(element, {
      state: delivery.state,
      text: delivery.text,
      event: joined(delivery.type, `${duration(now - delivery.at)} ago`),
      target: delivery.target,
      reason: delivery.reason,
      tries: delivery.attempts,
      next: delivery.next_try_at > now && `next in ${duration(delivery.next_try_at - now)}`,
    });
  });
  const left = deliveries.length - MAX_ROWS;
  say("outbox-more", left > 0 && `And ${left} more: “unstall outbox” lists them.`);
}
