// Ask one JavaScript SDK each prompt on stdin, many at once and with its retries off, and print what its caller got.
// usage: [RETRIES=N] node driver.js SDK [BASE_URL]
import { json } from "node:stream/consumers";

const AT_ONCE = 64;
const model = "rehearsal";
const [sdk, url] = process.argv.slice(2);
const maxRetries = Number(process.env.RETRIES ?? 0);
const options = (suffix) => ({ apiKey: "dummy", baseURL: url && url + suffix, maxRetries });
const user = (content) => [{ role: "user", content }];

const openai = async () => new (await import("openai")).default(options("/v1"));
const anthropic = async () => new (await import("@anthropic-ai/sdk")).default(options(""));
const aiOpenai = async () => (await import("@ai-sdk/openai")).createOpenAI(options("/v1"));
const aiAnthropic = async () => (await import("@ai-sdk/anthropic")).createAnthropic(options("/v1"));
const googleOld = async () => new (await import("@google/generative-ai")).GoogleGenerativeAI("dummy");

// Each of these yields pieces of the answer: [text, tool arguments].

async function* chat(client, prompt) {
  for await (const chunk of await client.chat.completions.create({ model, messages: user(prompt), stream: true })) {
    for (const { delta } of chunk.choices) yield [delta.content, delta.tool_calls?.[0].function.arguments];
  }
}

async function* responses(client, prompt) {
  for await (const event of client.responses.stream({ model, input: prompt })) {
    if (event.type === "response.output_text.delta") yield [event.delta];
    if (event.type === "response.function_call_arguments.delta") yield ["", event.delta];
  }
}

async function* messages(client, prompt) {
  const message = await client.messages.stream({ model, max_tokens: 100, messages: user(prompt) }).finalMessage();
  for (const block of message.content) yield [block.text, JSON.stringify(block.input)];
}

async function* streamText(chosen, prompt) {
  const { streamText, jsonSchema } = await import("ai");
  const tools = { lookup: { inputSchema: jsonSchema({ type: "object" }) } };
  const { fullStream } = streamText({ model: chosen, prompt, tools, maxRetries, maxOutputTokens: 100, onError() {} });
  for await (const part of fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") yield [part.text];
    if (part.type === "tool-call") yield ["", JSON.stringify(part.input)];
  }
}

async function* generate(client, prompt) {
  const { stream, response } = await client.getGenerativeModel({ model }, { baseUrl: url }).generateContentStream(prompt);
  // It rejects together with the stream, and would end the process if nobody listened.
  const failure = response.then(() => null, (error) => error);
  for await (const chunk of stream) yield [chunk.text(), JSON.stringify(chunk.functionCalls()?.[0].args)];
  if (await failure) throw await failure;
}

const [connect, ask] = {
  "js-openai-chat": [openai, chat],
  "js-openai-responses": [openai, responses],
  "js-anthropic": [anthropic, messages],
  "js-ai-chat": [aiOpenai, (provider, prompt) => streamText(provider.chat(model), prompt)],
  "js-ai-responses": [aiOpenai, (provider, prompt) => streamText(provider.responses(model), prompt)],
  "js-ai-anthropic": [aiAnthropic, (provider, prompt) => streamText(provider(model), prompt)],
  "js-generative-ai": [googleOld, generate],
}[sdk];
const client = await connect();

async function call(prompt) {
  const got = { text: "", arguments: "", error: null };
  const began = performance.now();
  try {
    for await (const [text, args] of ask(client, prompt)) {
      got.text += text ?? "";
      got.arguments += args ?? "";
    }
  } catch (error) {
    got.error = `${error.name}: ${error.message}`;
  }
  return { ...got, seconds: (performance.now() - began) / 1000 };
}

const results = [];
const waiting = (await json(process.stdin)).entries();
const work = async () => {
  for (const [index, prompt] of waiting) results[index] = await call(prompt);
};
await Promise.all(Array.from({ length: AT_ONCE }, work));
process.stdout.write(JSON.stringify(results), () => process.exit());
