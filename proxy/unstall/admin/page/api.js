// Every request is short. A browser allows six connections to a host, so a stream for each tab would leave none for a
// kill.

export class Refused extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export async function ask(route, { method = "GET", timeoutMs = 30_000, ...parameters } = {}) {
  // `fetch` refuses an address that holds a login, as the page's own can.
  const address = new URL(route, location.origin + location.pathname);
  address.search = new URLSearchParams(parameters);
  const response = await fetch(address, { method, signal: AbortSignal.timeout(timeoutMs) });
  const isJson = response.headers.get("content-type") === "application/json";
  const body = await (isJson ? response.json() : response.text());
  if (!response.ok) throw new Refused(response.status, body.error ?? `status ${response.status}`);
  return body;
}
