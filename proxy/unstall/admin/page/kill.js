// A kill must hit the attempt that the user saw, once. So a button sleeps for a moment whenever it moves or comes to
// mean something else, and the request names the attempt, which the proxy checks.

import { Refused, ask } from "./api.js";
import { redraw, write } from "./dom.js";

const SETTLE_MS = 1000;
// A line of text that comes or goes above a button does not put another one under the pointer.
const SLACK_PIXELS = 24;
const NEWS_MS = 8000;
const OUTCOMES = {
  ok: "The agent got a whole answer.",
  rescued: "The agent got a whole answer.",
  aborted: "The request was ended, so that the agent can retry.",
  provider_error: "The next attempt got an error.",
  cancelled: "The agent then hung up.",
};

export class KillButton {
  #button;
  #result;
  #isTunnel;
  #flow;
  #ended = false;
  #meaning = null;
  #top = null;
  #settling = null;
  // The attempt for which a kill is on its way, or has worked.
  #aimedAt = null;
  #killed = false;
  #outcome = null;
  #news = "";
  #newsUntil = 0;

  constructor(row, flow, isTunnel) {
    this.#button = row.querySelector("button");
    this.#result = row.querySelector(".result");
    this.#isTunnel = isTunnel;
    this.#button.setAttribute("aria-label", `Kill flow ${flow.id}`);
    this.#button.title = isTunnel ? "Close this tunnel" : "Treat this attempt as stalled: replay it, or let the agent retry";
    this.#button.addEventListener("click", (event) => this.#onClick(event));
    this.#button.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  }

  // While this is true, the row stays even if its flow has ended.
  get hasNews() {
    return performance.now() < this.#newsUntil;
  }

  follow(flow, { ended, stuck }) {
    this.#flow = flow;
    this.#ended = ended;
    const meaning = `${flow.attempt} ${stuck}`;
    const top = this.#button.getBoundingClientRect().top + window.scrollY;
    if (meaning !== this.#meaning || Math.abs(top - this.#top) > SLACK_PIXELS) this.#settle();
    this.#meaning = meaning;
    this.#top = top;
    if (this.#killed && !ended) this.#newsUntil = performance.now() + NEWS_MS;
    if (this.#killed && ended && this.hasNews && !this.#outcome && !this.#isTunnel) this.#findOutcome();
    this.#draw();
  }

  get #hasTarget() {
    const isOffline = document.body.classList.contains("lost");
    return !isOffline && !this.#ended && !this.#flow.next_try && this.#flow.attempt !== this.#aimedAt;
  }

  #settle() {
    clearTimeout(this.#settling);
    this.#settling = setTimeout(() => {
      this.#settling = null;
      this.#draw();
    }, SETTLE_MS);
  }

  #draw() {
    // Not `disabled`, which would drop the keyboard's focus.
    this.#button.setAttribute("aria-disabled", !this.#hasTarget || this.#settling !== null);
    const isCurrent = this.#killed || this.hasNews;
    write(this.#result, isCurrent ? [this.#news, this.#sequel()].join(" ").trim() : "");
  }

  #sequel() {
    if (!this.#killed || this.#isTunnel) return "";
    if (this.#ended) return OUTCOMES[this.#outcome] ?? "The request has ended.";
    return this.#flow.attempt === this.#aimedAt ? "" : `Attempt ${this.#flow.attempt} has taken its place.`;
  }

  #tell(news, killed = false) {
    this.#news = news;
    this.#killed = killed;
    this.#newsUntil = performance.now() + NEWS_MS;
    this.#draw();
  }

  #onClick(event) {
    const isSecondClick = event.detail > 1;
    if (isSecondClick || !this.#hasTarget) return;
    if (this.#settling === null) this.#kill();
    else if (!this.#killed) this.#tell("Nothing was killed: this row had just changed.");
  }

  async #kill() {
    const { id, attempt, proxy } = this.#flow;
    this.#aimedAt = attempt;
    this.#tell("Killing…");
    try {
      await ask(`api/flows/${encodeURIComponent(id)}/kill`, { method: "POST", timeoutMs: NEWS_MS, attempt, proxy });
      this.#tell(this.#isTunnel ? "Closed this tunnel." : `Killed attempt ${attempt}.`, true);
    } catch (error) {
      this.#aimedAt = null;
      const isCertain = error instanceof Refused && error.status < 500;
      this.#tell(`${isCertain ? "Nothing was killed" : "The kill may not have arrived"}: ${error.message}.`);
    }
    redraw();
  }

  async #findOutcome() {
    // The row has said that the request has ended. A history that is off, or not yet written, adds nothing to that.
    const detail = await ask(`api/history/${encodeURIComponent(this.#flow.id)}`).catch(() => null);
    this.#outcome = detail?.request.outcome;
    this.#draw();
  }
}
